"""Exported C estimates a model's unknowns, and keeps them out of x, P and Q."""

import numpy as np
import pytest

import ptpe_filter as pf
from tests.export.test_export import check, run
from tests.support.adaptive_cases import CASES
from tests.support.oracles import close

MAIN = r"""
#include <stdio.h>
#include "kalman.h"
static kalman_filter kf;
int main(void) {
    const double z[] = {0.5, 0.2}, start[] = {0.5, -1}, P[] = {2, 0.5, 0.5, 1};
    double x[KALMAN_STATES], cov[KALMAN_STATES * KALMAN_STATES], mean[KALMAN_UNKNOWNS], std[KALMAN_UNKNOWNS];
    if (kalman_init(&kf) || kalman_predict(&kf) || kalman_update(&kf, z) || kalman_restart(&kf, start, P)) return 1;
    if (kalman_noisy_predict(&kf, P) || kalman_update(&kf, z)) return 1;
    kalman_get_x(&kf, x), kalman_get_P(&kf, cov), kalman_get_unknowns(&kf, mean, NULL);
    kalman_get_unknowns(&kf, NULL, std);
    printf("%.17g %.17g %.17g %.17g\n", x[1], cov[2], mean[KALMAN_UNKNOWN_2_BIAS + 1], std[KALMAN_UNKNOWN_2_BIAS]);
    return 0;
}
"""


@pytest.mark.parametrize(("name", "options"), [("grey_box", {"components": 2}), ("continuous", {"dtype": "float"})])
def test_the_check_replays_them(name, options, tmp_path):
    model, _, data = CASES[name]()
    pf.export_c(model, tmp_path, **data, **options)
    assert "OK: 8 steps" in check(tmp_path)


def test_a_restart_and_a_given_noise_speak_of_x_alone(tmp_path):
    model, P = CASES["last_layer"]().model, [[2, 0.5], [0.5, 1]]
    pf.export_c(model, tmp_path)
    (tmp_path / "main.c").write_text(MAIN)
    run("gcc", "-std=c99", "-Wall", "-Werror", "main.c", "kalman.c", "-lm", "-o", "main", folder=tmp_path)
    found = np.array(run(str(tmp_path / "main"), folder=tmp_path).split(), float)
    track = pf.filter(model, [[0.5, 0.2]], start=pf.Belief([0.5, -1], P), Q=P)
    bias = track.unknowns["2.bias"]
    close(found, [track.mean[0, 1], track.cov[0, 1, 0], bias.mean[0, 1], bias.std[0, 0]])
