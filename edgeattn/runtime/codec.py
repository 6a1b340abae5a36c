"""The two ends of detection, for a model that something else runs."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from edgeattn.backends.cuda.frames import on_host
from edgeattn.core.description.metadata import ModelInfo
from edgeattn.core.detections import Detections
from edgeattn.core.frames import as_frame
from edgeattn.core.letterbox import Placement, letterbox, to_input
from edgeattn.runtime.wanted import DEFAULT_CONF, Classes, Conf, class_ids, thresholds
from edgeattn.tasks.choice import task_for
from edgeattn.tasks.detect import Wanted


class Codec:
    """Turns a frame into a model's input, and its outputs into `Detections`, just as `Detector` does.

    Args:
        description: The JSON under the key "edgeattn" in a Triton config's parameters or an ONNX file's metadata.
        conf: As for `Detector`.
        classes: As for `Detector`.

    Example:
        >>> codec = edgeattn.Codec(description)
        >>> images, placement = codec.prepare(frame)
        >>> found = codec.decode(run_somewhere(images), placement)
    """

    def __init__(self, description: str, conf: Conf = DEFAULT_CONF, classes: Classes | None = None) -> None:
        self.info = info = ModelInfo.from_json(description)
        self._task = task_for(info)
        ids = None if classes is None else class_ids(classes, info.names)
        self._wanted = Wanted(thresholds(conf, info.names), ids, max_det=info.max_det)

    def prepare(self, frame: Any) -> tuple[np.ndarray, Placement]:
        """The model's input, with the frame in every place of the batch, and what `decode` needs to map boxes back."""
        canvas, placement = letterbox(on_host(as_frame(frame)), self.info.size_hw)
        return to_input(np.stack([canvas] * self.info.batch), self.info.input_layout), placement

    def decode(self, outputs: Mapping[str, np.ndarray], placement: Placement) -> Detections:
        """From all of the model's outputs, by name and with their batch axis."""
        first = {name: output[0] for name, output in outputs.items()}
        return self._task.to_source(self._task.decode(first, self._wanted).rows, placement, first)
