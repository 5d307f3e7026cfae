"""`python -m ptpe_filter` is the `ptpe-filter` command."""

from .cli import main

if __name__ == "__main__":
    main()
