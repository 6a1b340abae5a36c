"""The `edgeattn` command. Each subcommand is the function `command` in the module of its name."""

import io
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

import typer

from edgeattn import EdgeAttnError, __version__
from edgeattn.api.calls import naming_extras
from edgeattn.cli.reports import showing_reports
from edgeattn.core.system.signals import handling

COMMANDS = ("demo", "deploy", "export", "calibrate", "build", "detect", "eval", "bench", "inspect", "train", "doctor")
NEED_TORCH = ("demo", "deploy", "export", "train")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"edgeattn {__version__}")
        raise typer.Exit


def _root(
    version: bool = typer.Option(False, "--version", callback=_print_version, is_eager=True, help="Print the version."),
) -> None:
    """Deploy object detectors with attention modules on Jetson and desktop GPUs."""


def _exit(number: int, _: object) -> None:
    sys.exit(128 + number)


def main(argv: Sequence[str] | None = None) -> None:
    args = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # File and class names may not fit the terminal's encoding.
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
    app.callback()(_root)
    asked = args[0] if args else ""
    try:
        # An exit on SIGTERM, unlike the default, removes partial files on its way out.
        with naming_extras(asked in NEED_TORCH), handling(_exit, signal.SIGTERM), showing_reports():
            # Start-up time counts, so only the command that was asked for is imported.
            for name in [asked] if asked in COMMANDS else COMMANDS:
                app.command(name)(import_module(f"edgeattn.cli.{name}").command)
            app(args, prog_name="edgeattn")
    except EdgeAttnError as error:
        sys.exit(f"error: {error.message}")
