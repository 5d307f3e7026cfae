"""A remainder is a shift where it wraps an angle, and a sawtooth where its jump matters."""

import math

import numpy as np
import pytest
import torch

import ptpe_filter as pf
from tests.support.captures import assert_exact, assert_lasts
from tests.support.oracles import close, sampled

TABLE = torch.sin(torch.arange(-100, 100, dtype=torch.float64) / 10)


def wrap(angle):
    return (angle + math.pi) % math.tau - math.pi


def interpolate(x, remainder):
    place = 10 * x + 100
    return torch.lerp(TABLE[place.long()], TABLE[place.long() + 1], remainder(place, 1))


CURVES = {
    "interpolation": (lambda x: interpolate(x, torch.remainder), [3.03, 6.05], [0.01, 0.03]),
    "interpolation by fmod": (lambda x: interpolate(x, torch.fmod), [3.03, 6.05], [0.01, 0.03]),
    "product": (lambda x: wrap(x[..., :1]) * x[..., 1:], [3, 1], [0.09, 0.09]),
    "unit": (lambda x: (0.1 * wrap(x)).tanh(), [3, -3.2], [0.09, 0.09]),
    "triangle wave": (lambda x: (x % 2 - 1).abs(), [1.9, -0.1], [0.09, 0.09]),
    "negative period": (lambda x: (x % -1) ** 2, [0.9, 0.05], [0.04, 0.04]),
    "sine of part of a turn": (lambda x: (x % 1).sin(), [0.98, 0.05], [0.01, 0.01]),
    "half angle": (lambda x: (wrap(x) / 2).sin(), [3, -3.2], [0.09, 0.09]),
    "sine of a map": (lambda x: (wrap(x) @ x.new_tensor([[1], [0.5]])).sin(), [0, 3.1], [0.01, 0.09]),
    "quantiser": (lambda x: x - x % 0.5, [1.95, 0.1], [0.01, 1]),
    "quantiser by fmod": (lambda x: x - x.fmod(0.5), [-1.95, 0.1], [0.01, 1]),
    "rounded curve": (lambda x: x.exp() + 0.25 - (x.exp() + 0.25) % torch.tensor(0.5), [0.2, 1], [0.01, 0.09]),
    "staircase as a term": (lambda x: x.flip(-1) + 3 * (x - x % 1), [1.95, 0.1], [0.01, 0.01]),
    "size of a bearing": (lambda x: torch.atan2(x[..., 1:], x[..., :1]).abs(), [-5, 0.1], [0.25, 0.25]),
    "saturated bearing": (lambda x: torch.atan2(x.sin(), x.cos()).clamp(-1, 1), [3.1, -3], [0.04, 0.04]),
    "periods in a tensor": (lambda x: (x % torch.tensor([1, 0.5])) ** 2, [0.9, 0.05], [0.04, 0.04]),
}


@pytest.mark.parametrize("name", CURVES)
def test_a_curve_sees_both_sides_of_the_jump(name):
    fn, mean, var = CURVES[name]
    true_mean, true_cov, _ = sampled(fn, np.array(mean), np.diag(var))
    out, deviation = pf.propagate(fn, mean, var), np.sqrt(true_cov.diagonal())
    close(out.mean / deviation, true_mean / deviation, 0, 0.2)
    close(np.sqrt(out.cov.diagonal()), deviation, 0.2)
    assert_exact(fn, 2)


def test_fmod_has_no_jump_at_zero():
    out = pf.propagate(lambda x: x.fmod(math.tau) ** 2, [0.05], 0.04)
    close(out.mean, [0.05**2 + 0.04])
    assert not out.sampled


@pytest.mark.parametrize("after", [lambda angle: angle, torch.sin])
def test_an_angle_carries_on_across_the_jump(after):
    wrapped, plain = (pf.propagate(fn, [3.1], 0.09) for fn in (lambda x: after(wrap(x)), lambda x: after(x)))
    close(wrapped.mean, plain.mean)
    close(wrapped.cov, plain.cov)


@pytest.mark.parametrize(
    "turn",
    [
        lambda x: wrap(x[:1]) + x[1:],
        lambda x: wrap(wrap(x[:1]) + x[1:]),
        lambda x: torch.where(x[1:] > -1, wrap(x[:1] + x[1:]), x[:1] + x[1:]),
    ],
)
def test_a_turned_angle_is_no_staircase(turn):
    out = pf.propagate(turn, [3.1, 0], [0.09, 0.01])
    close(out.mean, [3.1])
    close(out.cov, [[0.1]])


WHOLE_TURNS = {
    "harmonic": lambda x, remainder: (3 * remainder(x, math.tau) + 1).cos(),
    "degrees": lambda x, remainder: remainder(x.rad2deg(), 360).deg2rad().sin(),
    "phase": lambda x, remainder: (math.tau * remainder(x / math.tau, 1)).sin(),
    "shared": lambda x, remainder: (remainder(x, math.tau) * x.new_tensor([1, 2])).sin(),
}


@pytest.mark.parametrize("remainder", [torch.remainder, torch.fmod])
@pytest.mark.parametrize("name", WHOLE_TURNS)
def test_a_sine_is_blind_to_whole_turns(name, remainder):
    fn, method = WHOLE_TURNS[name], pf.PTPE(check=False)
    wrapped = pf.propagate(lambda x: fn(x, remainder), [6.2], 0.09, method=method)
    plain = pf.propagate(lambda x: fn(x, lambda a, _: a), [6.2], 0.09, method=method)
    close(wrapped.mean, plain.mean)
    close(wrapped.cov, plain.cov)


def test_a_bearing_away_from_its_cut_keeps_its_closed_form():
    def slip(x, angle):
        return (3 * angle(x[1:], x[:1])).tanh()

    out = pf.propagate(lambda x: slip(x, torch.atan2), [10, 0.1], 0.04)
    plain = pf.propagate(lambda x: slip(x, lambda y, x: (y / x).atan()), [10, 0.1], 0.04)
    close(out.mean, plain.mean, 1e-3)
    close(out.cov, plain.cov, 1e-2)
    assert not out.sampled


def test_a_saved_shift_stays_one(tmp_path):
    assert_lasts(lambda x: x + (x + 0.6).fmod(math.tau).sin() + wrap(x + 2).sin().abs(), 2, tmp_path / "model")


def test_both_kinds_are_saved(tmp_path):
    assert_lasts(lambda x: x.fmod(3) + 0.1 * x.fmod(0.75) ** 2 + 0.1 * (x % 1).tanh(), 2, tmp_path / "model")
