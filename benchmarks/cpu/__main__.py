"""Measure speed, growth and accuracy, and rebuild docs/benchmarks.md: python benchmarks/cpu [NAME ...]"""

import argparse
import importlib
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path += [str(ROOT / "benchmarks"), str(ROOT / "examples")]
PARTS = ("speed", "growth", "accuracy")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"among {', '.join(PARTS)}; all by default")
    names = parser.parse_args().names or PARTS
    if unknown := set(names) - set(PARTS):
        parser.error(f"there is no benchmark {', '.join(sorted(unknown))}")
    for name in names:
        importlib.import_module(name).main()
