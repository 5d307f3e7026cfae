"""Time the filter on a GPU against the native engine on two cores and against eager PyTorch, in one run.

python benchmarks/gpu.py          the benchmark
python benchmarks/gpu.py --test   the CUDA tests first
"""

import argparse
import os
import subprocess
import sys
import time
import warnings
from importlib import import_module
from pathlib import Path
from unittest import mock

import torch
from torch import nn

import ptpe_filter as pf
from ptpe_filter.fusion.dispatch import has_triton

TESTS = [
    Path(__file__).resolve().parents[1] / "tests" / name
    for name in ("filters/test_cuda.py", "moments/gpu/test_fused.py")
]
NATIVE, EAGER, FULL = "native, two cores", "eager PyTorch", "kernels and graph"
SWITCHES = {EAGER: "00", "kernels alone": "10", "graph alone": "01", FULL: "11"}
TARGETS = {NATIVE: 50, EAGER: 3}  # for float32 and 16,384 tracks


def problem(tracks, steps, dtype):
    """A 4-64-64-4 tanh network as the dynamics, and noisy readings of two of its states."""
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 4)).to(dtype)
    x, z = torch.randn(tracks, 4, dtype=dtype), torch.empty(tracks, steps, 2, dtype=dtype)
    with torch.no_grad():
        for t in range(steps):
            x = net(x) + 0.3 * torch.randn_like(x)
            z[:, t] = x[:, :2] + 0.3 * torch.randn_like(x[:, :2])
    return pf.StateSpaceModel(net, torch.eye(4)[:2], Q=0.09, R=0.09, x0=torch.zeros(4), P0=1.0), z


def timed(model, z, engine, repeats):
    """The least time for a whole call of `pf.filter`, and the last means. Compiling is left out; recording is not."""
    pf.filter(model, z[:, :10], engine=engine)
    seconds = []
    for _ in range(repeats):
        torch.cuda.synchronize()
        start = time.perf_counter()
        track = pf.filter(model, z, engine=engine)
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return min(seconds), track.mean[:, -1].cpu()


def compare(tracks, steps, repeats, dtype):
    """Print the table for one precision, and say whether every route gave the same means."""
    model, z = problem(tracks, steps, dtype)
    results = {NATIVE: timed(model, z, "native", repeats)}
    model, z = model.to("cuda"), z.to("cuda")
    for name, (kernels, graph) in SWITCHES.items():
        with mock.patch.dict(os.environ, PTPE_FILTER_TRITON=kernels, PTPE_FILTER_CUDA_GRAPHS=graph):
            results[name] = timed(model, z, "torch", repeats)
    print(f"\n{dtype!s:<20}{'ms a step':>10}{'µs a track':>12}{f'over {FULL}':>25}{'difference':>12}")
    agree = True
    for name, (seconds, mean) in results.items():
        ratio, difference = seconds / results[FULL][0], float((mean - results[NATIVE][1]).abs().max())
        line = f"{name:<20}{seconds / steps * 1e3:10.3f}{seconds / steps / tracks * 1e6:12.4f}"
        line += f"{ratio:25.1f}{difference:12.1e}"
        if name in TARGETS and dtype == torch.float32 and tracks == 16_384:
            line += f"   target {TARGETS[name]}: {'met' if ratio >= TARGETS[name] else 'missed'}"
        print(line)
        agree &= difference <= torch.finfo(dtype).eps ** 0.5
    return agree


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--test", action="store_true", help="run the CUDA tests first")
    parser.add_argument("--tracks", type=positive, default=16_384)
    parser.add_argument("--steps", type=positive, default=200)
    parser.add_argument("--repeats", type=positive, default=3)
    given = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit(f"PyTorch {torch.__version__} finds no CUDA device, so nothing was tested or measured.")
    if not has_triton():
        sys.exit("Triton is not installed, so the kernels cannot be tested or measured.")
    failed = given.test and subprocess.run([sys.executable, "-m", "pytest", "-q", *TESTS]).returncode
    warnings.simplefilter("error", pf.FallbackWarning)  # a fallback would be timed under the wrong name
    torch.set_num_threads(2)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, Triton {import_module('triton').__version__}")
    print(f"PTPE, 4-64-64-4 tanh, {given.tracks:,} tracks of {given.steps} steps, best of {given.repeats}")
    agree = [compare(given.tracks, given.steps, given.repeats, dtype) for dtype in (torch.float32, torch.float64)]
    if failed or not all(agree):
        sys.exit("The CUDA tests failed." if failed else "The GPU's means differ from the native engine's.")


if __name__ == "__main__":
    main()
