"""From a PyTorch model to a checked ONNX network."""

import copy
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from edgeattn import __version__
from edgeattn.core.description.metadata import InputLayout, ModelInfo
from edgeattn.core.errors import EdgeAttnError
from edgeattn.core.letterbox import to_input
from edgeattn.export.checks import Exported, canvases_for, check_size, differences, within_limits
from edgeattn.export.resizable import with_resizing
from edgeattn.export.tracing import trace
from edgeattn.graph.answers import Answer, Answerer
from edgeattn.graph.network import Network
from edgeattn.graph.overflow import find_fp32_nodes
from edgeattn.graph.parity import check_stored
from edgeattn.graph.photos import range_inputs
from edgeattn.graph.rewrites import remove_splits
from edgeattn.graph.rules import check_rules
from edgeattn.models.load import Loaded
from edgeattn.models.network import YOLO


@torch.no_grad()
def _torch_answer(model: YOLO, canvas: np.ndarray) -> Answer:
    x = torch.from_numpy(to_input(canvas[None], model.input_layout)).to(next(model.parameters()).dtype)
    fields = model.head.decode(model(x), model.strides)
    if not all(field.isfinite().all() for field in fields):
        raise EdgeAttnError("The model gives NaN or infinity in PyTorch: its training diverged. Use other weights.")
    return Answer(*(field[0].numpy() for field in fields))


def _cause(model: YOLO, canvases: np.ndarray, expected: list[Answer], errors: np.ndarray) -> str:
    """Why the graph is so far from PyTorch. PyTorch's own distance from an FP64 run shows what rounding can do."""
    with suppress(RuntimeError):  # A user's layer may insist on FP32.
        again, exact = ([_torch_answer(one, x) for x in canvases] for one in (model, copy.deepcopy(model).double()))
        rounding, varies = (differences(expected, x, model.head.description()).max(axis=0) for x in (exact, again))
        if not varies.any() and within_limits(np.where(errors > 10 * rounding, errors, 0)):
            return (
                "FP32's own rounding explains that: PyTorch's FP32 result is itself {:.2f} px and {:.4f} from its FP64 "
                "one. The model magnifies tiny errors, as one does that is barely trained or is shown unfamiliar "
                "images. Check it on images of its own kind with --images, or train it further."
            ).format(*rounding)
    return (
        "A layer probably branches on its input's values or draws random numbers, which tracing cannot follow. Write "
        "its forward without them."
    )


def export_onnx(
    loaded: Loaded,
    size_hw: tuple[int, int],
    batch: int = 1,
    input_layout: InputLayout = "uint8_nhwc_bgr",
    frames: Iterable[np.ndarray] | None = None,
    provenance: dict[str, Any] | None = None,
    resizable: bool = False,
) -> Exported:
    """Fuse, trace, simplify and rewrite in FP32, then compare with the unfused model on `frames` or bundled photos."""
    model = loaded.model.eval()
    check_size(size_hw, batch, int(max(model.strides)))
    canvases = canvases_for(frames, size_hw, model.channels)
    expected = [_torch_answer(model, canvas) for canvas in canvases]
    info = ModelInfo(
        names=tuple(loaded.names),
        size_hw=size_hw,
        batch=batch,
        input_layout=model.input_layout,
        head=model.head.description(),
        license=loaded.license or "",
        attention=model.attention_blocks(),
        provenance={"edgeattn": __version__, **(provenance or {})},
    )
    fused = model.fuse().eval()

    def traced(batch: int, size_hw: tuple[int, int]) -> ir.Model:
        return trace(fused, (batch, model.channels, *size_hw))

    trunk = remove_splits(traced(batch, size_hw))
    network = Network.from_levels(trunk, info, model.head.nms, model.head.anchor_boxes(model.strides))
    if input_layout == "uint8_nhwc_bgr":
        network = network.taking_bytes()
    check_rules(network.trunk)
    network = replace(network, pinned=find_fp32_nodes(network.trunk, range_inputs(canvases, network.info)))

    errors = differences(expected, Answerer(network)(canvases), info.head).max(axis=0)
    box_error, score_error = errors.tolist()
    if not within_limits(errors):
        raise EdgeAttnError(
            f"The ONNX graph differs from PyTorch by up to {box_error:.2f} px and {score_error:.4f} in score, so it "
            f"was not written. {_cause(model, canvases, expected, errors)}"
        )
    check_stored(network, canvases, expected)
    exported = Exported(network, canvases, box_error, score_error)
    if resizable:
        return with_resizing(exported, traced, lambda others: [_torch_answer(model, canvas) for canvas in others])
    return exported
