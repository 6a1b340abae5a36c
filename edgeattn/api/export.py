"""From a checkpoint to an ONNX file."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from edgeattn.api.calls import Images, PathLike, Range, Size, public
from edgeattn.api.results import Export
from edgeattn.api.steps.forks import Code
from edgeattn.core.description.metadata import MAX_DETECTIONS
from edgeattn.core.own_files import model_file
from edgeattn.core.progress import Listener


@public
def export_onnx(
    weights: PathLike | None,
    output: PathLike,
    *,
    model: PathLike | None = None,
    imgsz: Size | None = None,
    batch: int = 1,
    precision: Literal["fp32", "fp16"] = "fp32",
    images: Images | None = None,
    data: PathLike | None = None,
    names: PathLike | Sequence[str] | None = None,
    input: Literal["uint8", "float"] = "uint8",
    scale: str | None = None,
    layers: Sequence[PathLike] | None = None,
    heads: int | None = None,
    fork: PathLike | None = None,
    python: PathLike | None = None,
    no_fork: bool = False,
    max_det: int = MAX_DETECTIONS,
    range: Range = None,
    progress: Listener | None = None,
) -> Export:
    """Convert a checkpoint to a simplified ONNX file, which is written only if it computes what the model does.

    Args:
        weights: A .pt or .safetensors checkpoint, a Hugging Face repository or its folder, or any tool's ONNX file.
        output: The ONNX file to write.
        model: A model YAML or a config's name, for the weights to fill.
        imgsz: The input's size. The default is the size that the model was trained at. With a height and a width the
            file stays at that shape. Otherwise it can be fitted to a video's frames, and built with another batch.
        batch: Images an inference.
        precision: An FP32 file can still be built as FP16 or calibrated to INT8.
        images: Images like those the model will see, to check it on. The default is four bundled photos.
        data: Labelled images. The result then has its AP, and a model far below its recorded AP is refused.
        names: Class names, or a file of them.
        input: "uint8" NHWC BGR is quickest; "float" NCHW RGB is for Ultralytics and DeepStream.
        scale: n, s, m, b, l or x, for a config. The default is the weights' own.
        layers: Python files with your own layer classes. They are run.
        heads: Attention heads, for a state dict, whose shapes do not tell.
        range: Black and white in 16-bit and floating-point images: (low, high), "LOW:HIGH" or "auto".
        fork: The folder of the code that trained the model, or "ultralytics" for the installed package. It is run,
            and the file is compared with its forward pass.
        python: The Python that has the fork's dependencies, if this one does not.
        no_fork: Rebuild a checkpoint that lies inside a fork without running that fork's code.
        max_det: The most detections a frame that the model can give.
        progress: Called with a `Progress` as the work goes on.

    Example:
        >>> exported = edgeattn.export_onnx("best.pt", "m.onnx", imgsz=(384, 640))
        >>> exported.path, exported.box_error
    """
    from edgeattn.api.steps import export, inputs

    named = [each for each in (weights, model, names) if isinstance(each, str | Path)]
    with model_file(path := Path(output), *named, suffixes=(".onnx",)) as partial:
        checkpoint = export.Checkpoint(weights, model, scale, names, layers, heads, Code(fork, python, no_fork))
        pictures, scorer = inputs.find_pictures(images, range), inputs.find_scorer(data, range)
        traced = export.trace(checkpoint, imgsz, batch, input, pictures, scorer, max_det)
        return replace(traced.save(partial, precision), path=path)
