"""The command line of a benchmark that is made of several scripts."""

import argparse
import importlib


def run_parts(description, parts, noun):
    """Call `main` of the modules that the command line names, or of all `parts`."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"among {', '.join(parts)}; all by default")
    names = parser.parse_args().names or parts
    if unknown := set(names) - set(parts):
        parser.error(f"there is no {noun} {', '.join(sorted(unknown))}")
    for name in names:
        importlib.import_module(name).main()
