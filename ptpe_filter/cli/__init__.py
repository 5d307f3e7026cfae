"""The `ptpe-filter` command. Each subcommand imports its libraries as it runs, so that help comes at once."""

import errno
import os
import signal
import sys
import warnings
from typing import Any

import click

from .demo import demo
from .diagnosing import diagnose
from .learning import fit, identify, train
from .models import export, inspect
from .running import compare, run
from .shared import examples, say


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        """Errors and warnings become single lines."""
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: say(f"Warning: {message}")
                return super().invoke(ctx)
        except (click.ClickException, click.Abort, click.exceptions.Exit):
            raise
        except Exception as error:
            if os.environ.get("PTPE_FILTER_TRACEBACK") or getattr(error, "errno", None) == errno.EPIPE:
                raise
            from ..io.logs.options import explain

            raise click.ClickException(explain(error)) from None


@click.group(
    cls=_Commands,
    commands=[train, identify, fit, run, diagnose, compare, inspect, export, demo],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    epilog=examples(
        "demo",
        "train bench.csv --states angle,rate --z angle --out model.safetensors",
        "run model.safetensors field.csv --z angle --out states.csv",
        "export model.safetensors --out c",
    ),
)
@click.version_option(package_name="ptpe_filter", prog_name="ptpe-filter")
def command() -> None:
    """Kalman filtering with learned models: from a log file to state estimates, and on to C."""


def main() -> None:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that unfinished files are removed
    command(prog_name="ptpe-filter")
