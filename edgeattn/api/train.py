"""Training and fine-tuning."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from edgeattn.api.calls import PathLike, Range, public
from edgeattn.core.progress import Listener
from edgeattn.training.settings import DEFAULT_SIZE, FINE_TUNING_RATE, FROM_SCRATCH_RATE, Settings

if TYPE_CHECKING:
    from edgeattn.training.trainer import Trained

DEFAULTS = {
    "epochs": Settings.epochs,
    "imgsz": f"the weights', or {DEFAULT_SIZE}",
    "batch": Settings.batch,
    "lr": f"{FINE_TUNING_RATE}; {FROM_SCRATCH_RATE} from scratch",
    "seed": Settings.seed,
}
"""What a new run uses for an argument that is None."""


@public
def train(
    data: PathLike | None = None,
    output: PathLike | None = None,
    *,
    model: PathLike | None = None,
    weights: PathLike | None = None,
    epochs: int | None = None,
    imgsz: int | None = None,
    batch: int | None = None,
    lr: float | None = None,
    val: PathLike | None = None,
    scale: str | None = None,
    flip: bool | None = None,
    amp: bool | None = None,
    seed: int | None = None,
    range: Range = None,
    layers: Sequence[PathLike] | None = None,
    resume: bool = False,
    device: str = "auto",
    progress: Listener | None = None,
) -> "Trained":
    """Train a model, or fine-tune one after inserting attention modules. It needs PyTorch.

    An argument that is None takes its default, or when resuming the value that the run began with.

    Args:
        data: Labelled images, as for `evaluate`. Its train split is learnt from.
        output: The run's folder. The default is a new one in runs/.
        model: A YAML file or a named config. The default is the weights' own.
        weights: The checkpoint to start from. Without it, training starts from scratch.
        epochs: Passes over the training images.
        imgsz: The side of the square input.
        batch: Images a step, in each process.
        lr: The peak learning rate.
        val: Labelled images that choose the best epoch. The default is the val split of `data`.
        scale: "n", "s", "m", "b", "l" or "x".
        flip: Whether to mirror images. Give False if left and right matter.
        amp: Whether to compute in 16 bits where that is quicker.
        seed: Seeds the new weights and the augmentation.
        layers: Python files with your own layer classes.
        resume: Continue the interrupted run in `output`.
        device: "auto", "cpu", "cuda" or "cuda:N".
        range: Black and white in 16-bit and floating-point images: (low, high), "LOW:HIGH" or "auto".
        progress: Called with a `Progress` as the work goes on.

    Example:
        >>> trained = edgeattn.train("data.yaml", "run", model="yolov10-cbam", weights="yolov10n.pt", epochs=30)
        >>> trained.path, trained.best["ap"]
    """
    options = {name: value for name, value in locals().items() if name in Settings.__dataclass_fields__}
    from edgeattn.training.trainer import train as run

    folder = None if output is None else Path(output)
    return run(options, folder, resume=resume, device=device, layers=list(map(Path, layers or ())))
