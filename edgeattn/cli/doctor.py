"""`edgeattn doctor`."""

from pathlib import Path
from typing import Annotated

import typer

from edgeattn import EdgeAttnError
from edgeattn.api.doctor import Finding, doctor
from edgeattn.cli.console import console
from edgeattn.cli.options import Device
from edgeattn.core.wording import counted


def command(
    full: Annotated[bool, typer.Option("--full", help="Also build, check and time a model in FP16 and INT8.")] = False,
    engine: Annotated[Path | None, typer.Option(help="The ONNX file or engine for --full to use.")] = None,
    images: Annotated[Path | None, typer.Option(help="Images for --full to calibrate and check it on.")] = None,
    json: Annotated[Path | None, typer.Option("--json", help="Write the findings here, for a bug report.")] = None,
    device: Device = "auto",
) -> None:
    """Check this machine, run a small engine, and give the command that mends each problem."""
    problems = [finding for finding in doctor(**locals(), show=_show) if finding.status == "problem"]
    if json:
        console.print(f"Wrote {json}")
    if problems:
        report = f"attach {json or 'the file that --json writes'} to a bug report"
        advice = (
            "Run the commands above, then check again"
            if any(each.fix for each in problems)
            else f"If the messages above do not mend that, {report}"
        )
        raise EdgeAttnError(f"{counted(len(problems), 'problem')} found. {advice}.")
    console.print("No problems found.")


def _show(finding: Finding) -> None:
    word, style = ("PROBLEM", "red") if finding.status == "problem" else (finding.status, None)
    console.print(f"{word:8} {finding.topic:17} " + finding.text.replace("\n", "\n" + 27 * " "), style=style)
    if finding.fix:
        console.print(f"{'':8} {'To mend it:':17} {finding.fix}", style="bold")
