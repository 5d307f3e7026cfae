"""Every Triton kernel compiles for an H100 (sm_90), with no card. Run as a module, this prints what was compiled."""

import json
import os
import re
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest

from tests.support import ROOT

pytestmark = pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")


def compile_all():
    """Call each launcher as a filter would, with a driver that names the target and launches nothing."""
    import torch
    import triton
    from triton.backends.compiler import GPUTarget

    from ptpe_filter.fusion.dispatch import load
    from ptpe_filter.moments.cells import flattened
    from ptpe_filter.program.ir import Level, Op
    from tests.support.cells import PATTERNS, random_taps

    class Driver:
        def get_current_target(self):
            return GPUTarget("cuda", 90, 32)

        def get_current_device(self):
            return 0

        def get_current_stream(self, device):
            return 0

    triton.runtime.driver.set_active(Driver())
    compiled, run = [], triton.JITFunction.run
    triton.JITFunction.run = lambda *args, **kwargs: compiled.append(run(*args, **kwargs | {"warmup": True}))

    def unit(name, *params):
        return {"op": Op("unit", 64, Level.NONLINEAR, params=params, unit=name), "order": 3, "constants": ()}

    full, white = [(64,), (64,), (4, 64), (4, 64)], [(37,), None, (5, 37), None]
    cases = [
        ("moments.gpu.coefficients.THROUGH_UNITS", [(64,), None, (4, 64), (4, 64)], unit("tanh")),
        ("moments.gpu.coefficients.THROUGH_UNITS", full, unit("sigmoid")),
        ("moments.gpu.coefficients.THROUGH_UNITS", white, unit("softplus") | {"order": 1}),
        ("moments.gpu.coefficients.THROUGH_UNITS", full, unit("silu")),
        ("moments.gpu.coefficients.THROUGH_UNITS", white, unit("gelu")),
        ("moments.gpu.coefficients.THROUGH_UNITS", full, unit("clamp", 0.0, float("inf"), 0.0) | {"order": 1}),
        ("moments.gpu.coefficients.THROUGH_UNITS", white, unit("clamp", -1.0, 1.0, 0.0)),
        ("moments.gpu.pairs.CONTRACT", 2 * [(4, 64), (4, 64), (4, 64), (4, 64), (64,)], {}),
        ("moments.gpu.pairs.CONTRACT", [(1, 45), None, (1, 45), (1, 45), (45,)], {}),
        ("moments.gpu.pairs.CONTRACT", [(34, 177), (34, 177), (4, 177), (34, 177), (177,)], {}),
        ("linalg.gpu.PRODUCT", [(4, 4), (4, 64)], {}),
        ("linalg.gpu.PRODUCT", [(34, 34), (34, 1)], {}),
        ("linalg.gpu.COLUMN_DOTS", [(34, 16), (34, 16)], {}),
        ("linalg.gpu.SYMMETRIC", [(34, 34)], {}),
        ("linalg.gpu.CHOLESKY", [(3, 3), (3,), "flags"], {}),
        ("linalg.gpu.CHOLESKY", [(1, 1), (1,), None], {}),
        ("linalg.gpu.SOLVE_LOWER", [(3, 3), (3, 5)], {}),
    ]
    for dtype in (torch.float32, torch.float64):
        for name, shapes, settings in cases:
            tensors = [
                s and (torch.ones(2, 3, dtype=torch.bool) if s == "flags" else torch.ones(2, *s, dtype=dtype))
                for s in shapes
            ]
            load(name).launch(*tensors, **settings)
        for names in (("cell state", "cell output"), ("layer", "square")):
            taps, patterns = random_taps(dict.fromkeys(names, 16), 34, True, dtype), tuple(map(PATTERNS.get, names))
            load("moments.gpu.cells.COVARIANCE").launch(*flattened(taps[0]), *flattened(taps[1]), patterns=patterns)
            offsets = torch.ones(2, 4, 34, dtype=dtype)
            load("moments.gpu.cells.VALUES_AT").launch(offsets, *flattened(taps[0]), pattern=patterns[0])
        while compiled:
            kernel = compiled.pop()
            yield {
                "name": kernel.name,
                "double": dtype == torch.float64,
                "shared": kernel.metadata.shared,
                "binary": len(kernel.asm["cubin"]),
                "ttir": kernel.asm["ttir"],
                "ptx": kernel.asm["ptx"],
            }


def test_kernels_compile_for_sm_90_in_full_precision(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-m", __name__], env=environment, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    kernels = json.loads(done.stdout)
    names = {"_through_units", "_narrow", "_wide", "_product", "_cholesky", "_solve_lower"}
    names |= {"_column_dots", "_symmetric", "_covariance", "_values_at"}
    assert {(k["name"], k["double"]) for k in kernels} == {(name, d) for name in names for d in (False, True)}
    for kernel in kernels:
        assert ".target sm_90" in kernel["ptx"]
        assert kernel["binary"] > 0
        assert kernel["shared"] <= 48 * 1024, kernel["name"]
        assert not re.search(r"mma\S*\.tf32|lg2\.approx", kernel["ptx"]), kernel["name"]
        # Triton makes a Python number float32 in some places. Any such number in a float64 kernel loses digits.
        other = "f32" if kernel["double"] else "f64"
        assert not re.search(rf"[ x<]{other}\b", kernel["ttir"]), kernel["name"]
        numbers = map(float, re.findall(r"constant (?:dense<)?(-?\d\.\d{10,}[-+E\d]*)>? : \S*f64", kernel["ttir"]))
        assert not [x for x in numbers if abs(x) > 1e-3 and float(np.float32(x)) == x], kernel["name"]


if __name__ == "__main__":
    print(json.dumps(list(compile_all())))
