"""From an FP32 ONNX file to an INT8 one."""

from dataclasses import replace
from pathlib import Path

from edgeattn.api.calls import Images, Method, PathLike, Range, public
from edgeattn.api.results import Calibration
from edgeattn.core.own_files import model_file
from edgeattn.core.progress import Listener


@public
def calibrate(
    onnx: PathLike,
    output: PathLike,
    *,
    images: Images | None = None,
    method: Method = "gradient",
    data: PathLike | None = None,
    max_drop: float | None = None,
    range: Range = None,
    progress: Listener | None = None,
) -> Calibration:
    """Quantize an ONNX file to INT8 from unlabelled images. It needs neither a GPU nor PyTorch.

    Args:
        onnx: An FP32 ONNX file, from edgeattn or another exporter.
        output: The INT8 ONNX file to write. A model that loses too many of FP32's detections is not written.
        images: About a hundred images like those the model will see. The default is the training images of `data`.
        method: How ranges are chosen. "gradient" is squared error weighted by its effect on detections.
        data: Labelled images to score both precisions on.
        max_drop: The AP points on `data`, such as 0.5, that INT8 may cost. Layers stay floating to meet it.
        range: Black and white in 16-bit and floating-point images: (low, high), "LOW:HIGH" or "auto".
        progress: Called with a `Progress` as the work goes on.

    Example:
        >>> int8 = edgeattn.calibrate("m.onnx", "m.int8.onnx", images="photos/")
        >>> int8.traffic.int8_outputs, int8.agreement.kept
    """
    from edgeattn.api.steps import inputs, int8
    from edgeattn.graph.reading import read_network

    with model_file(path := Path(output), Path(onnx), suffixes=(".onnx",)) as partial:
        pictures, scorer = inputs.calibration_inputs(images, data, int8=True, range=range)
        int8.check_options(pictures, scorer, max_drop)
        network, calibration = int8.quantize(read_network(Path(onnx)), pictures, scorer, max_drop, method)
        network.save(partial)
    return replace(calibration, path=path)
