"""Showing the library's reports: sentences as lines, and long steps as a bar that only a terminal gets."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from edgeattn.cli.console import console, stderr
from edgeattn.core.progress import Progress, listening


class _Display:
    def __init__(self) -> None:
        self._bar: Any = None

    def __call__(self, report: Progress) -> None:
        if report.done is None or report.done == report.total:
            self.clear()
            if report.done is None:
                console.print(report.text)
        elif stderr.is_terminal:
            self._bar = self._bar or _start_bar()
            self._bar.update(self._bar.task_ids[0], description=report.text, completed=report.done, total=report.total)

    def clear(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None


def _start_bar() -> Any:
    from rich import progress

    columns = progress.TextColumn("{task.description}", markup=False), progress.BarColumn()
    bar = progress.Progress(
        *columns, progress.TaskProgressColumn(), progress.TimeElapsedColumn(), console=stderr, transient=True
    )
    bar.add_task("", total=None)
    bar.start()
    return bar


@contextmanager
def showing_reports() -> Iterator[None]:
    display = _Display()
    try:
        with listening(display):
            yield
    finally:
        display.clear()
