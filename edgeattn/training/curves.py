"""The picture of a run's losses and AP."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from edgeattn.core.files import atomic_path
from edgeattn.training.loss import GAINS

PANELS = {
    "Training loss": {f"{term}_loss": term for term in GAINS},
    "Validation": {"ap": "AP50-95", "ap50": "AP50"},
}


def draw_curves(path: Path, history: Sequence[Mapping[str, float]]) -> None:
    figure = Figure((10, 4))
    for axes, (title, lines) in zip(figure.subplots(1, len(PANELS)), PANELS.items(), strict=True):
        for column, label in lines.items():
            axes.plot([row["epoch"] for row in history], [row[column] for row in history], ".-", label=label)
        axes.set(title=title, xlabel="epoch", ylim=(0, None))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
        axes.legend()
    figure.subplots_adjust(0.05, 0.12, 0.98, 0.92, 0.15)
    with atomic_path(path) as partial:
        figure.savefig(partial)
