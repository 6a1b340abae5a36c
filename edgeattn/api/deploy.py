"""From a checkpoint to a folder that is ready to copy to a device."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from edgeattn.api.calls import Images, PathLike, Precision, Range, Size, public
from edgeattn.api.results import Deployment
from edgeattn.api.steps.forks import Code
from edgeattn.core.description.metadata import MAX_DETECTIONS
from edgeattn.core.progress import Listener, warning_once


@public
def deploy(
    weights: PathLike | None,
    output: PathLike,
    *,
    precision: Precision = "fp16",
    images: Images | None = None,
    data: PathLike | None = None,
    max_drop: float | None = None,
    model: PathLike | None = None,
    imgsz: Size | None = None,
    batch: int = 1,
    names: PathLike | Sequence[str] | None = None,
    input: Literal["uint8", "float"] = "uint8",
    scale: str | None = None,
    layers: Sequence[PathLike] | None = None,
    heads: int | None = None,
    fork: PathLike | None = None,
    python: PathLike | None = None,
    no_fork: bool = False,
    max_det: int = MAX_DETECTIONS,
    target: str | None = None,
    device: str = "auto",
    dla: int | None = None,
    quick: bool = False,
    triton: bool = False,
    range: Range = None,
    progress: Listener | None = None,
) -> Deployment:
    """Export, calibrate, build, check and time a model, and write a report. The folder changes whole or not at all.

    The arguments that are not listed here are those of `export_onnx`, `calibrate` and `build_engine`.

    Args:
        weights: A .pt or .safetensors checkpoint, a Hugging Face repository or its folder, or any tool's ONNX file.
        output: The folder to write.
        precision: "int8" needs `images` or `data`.
        device: Where to build and time. With "cpu", or with no GPU, the folder has no engine.
        triton: Also write a Triton model repository and a client.
        progress: Called with a `Progress` as the work goes on.

    Example:
        >>> deployed = edgeattn.deploy("best.pt", "out/", precision="int8", data="data.yaml")
        >>> deployed.verdict.file, deployed.verdict.accuracy_proven
        >>> {variant.precision: variant.ap for variant in deployed.variants}
    """
    from edgeattn.api.steps import export
    from edgeattn.api.steps.deployment import Plan
    from edgeattn.deployment.folder import staged

    checkpoint = export.Checkpoint(weights, model, scale, names, layers, heads, Code(fork, python, no_fork))
    plan = Plan.prepare(Path(output), precision, images, data, range, max_drop, target, device, dla, quick, triton)
    with warning_once(), staged(plan.folder, Path(weights or "")) as stage:
        return plan.run(export.trace(checkpoint, imgsz, batch, input, plan.pictures, plan.scorer, max_det), stage)
