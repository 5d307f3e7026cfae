"""Run the papers' experiments, and rebuild the figures of docs/papers.md: python benchmarks/papers [NAME ...]"""

import argparse
import importlib
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))

EXPERIMENTS = ("activations", "resnets", "tightness", "variational")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"among {', '.join(EXPERIMENTS)}; all by default")
    names = parser.parse_args().names or EXPERIMENTS
    if unknown := set(names) - set(EXPERIMENTS):
        parser.error(f"there is no experiment {', '.join(sorted(unknown))}")
    for name in names:
        importlib.import_module(name).main()
