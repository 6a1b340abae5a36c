"""Pictures of where each attention block acts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from edgeattn.core.errors import EdgeAttnError
from edgeattn.core.letterbox import letterbox, to_input
from edgeattn.models.network import YOLO

PANEL_SIDE, CAPTION_HEIGHT = 560, 46


@dataclass(frozen=True)
class AttentionMap:
    path: str
    kind: str
    measure: str
    values: np.ndarray
    """One for each position of the block's input, which spans the whole letterboxed canvas."""


class _Softmaxes(TorchFunctionMode):
    """Records how much weight each key gets in every softmax over pairs, averaged over heads and queries."""

    def __init__(self) -> None:
        super().__init__()
        self.received: list[tuple[int, Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if getattr(func, "__name__", "") == "softmax" and result.dim() == 4:
            self.received.append((result.shape[2], result.mean((0, 1, 2))))
        return result


def _measure(inputs: list[Tensor], y: Tensor, received: list[tuple[int, Tensor]]) -> tuple[str, Tensor]:
    x, keys = inputs[0], inputs[-1]
    for queries, weights in received:
        if len(weights) == keys[0, 0].numel() and queries in (1, x[0, 0].numel()):
            return "attention received, 1 = even", weights.reshape(keys.shape[2:]) * len(weights)
    if y.shape[2:] != x.shape[2:]:
        return "output strength", y[0].norm(dim=0)
    return "gain, |output| / |input|", y[0].norm(dim=0) / x[0].norm(dim=0).clamp(min=1e-12)


@torch.no_grad()
def attention_maps(model: YOLO, canvas: np.ndarray) -> list[AttentionMap]:
    """A map for each attention block of an unfused model, from a letterboxed BGR canvas."""
    maps, softmaxes = [], _Softmaxes()

    def recorder(path: str, kind: str) -> Callable[..., None]:
        def record(module: Any, args: Any, output: Any) -> None:
            inputs, y = args[0] if isinstance(args[0], list) else [args[0]], output
            y = y[0] if isinstance(y, tuple) else y
            if inputs[0].dim() == y.dim() == 4:
                measure, values = _measure(inputs, y, softmaxes.received)
                maps.append(AttentionMap(path, kind, measure, values.numpy()))

        return record

    hooks = []
    for path, kind in model.attention_blocks().items():
        block = model.get_submodule(path)
        hooks.append(block.register_forward_pre_hook(lambda *_: softmaxes.received.clear()))
        hooks.append(block.register_forward_hook(recorder(path, kind)))
    try:
        with softmaxes:
            model.eval()(torch.from_numpy(to_input(canvas[None], model.input_layout)))
    finally:
        for hook in hooks:
            hook.remove()
    return maps


def draw_attention(model: YOLO, bgr: np.ndarray, size_hw: tuple[int, int]) -> np.ndarray:
    """A sheet of the picture, then the picture under each block's map, coloured from its least to its most."""
    canvas, placement = letterbox(bgr, size_hw)
    maps = attention_maps(model, canvas)
    if not maps:
        raise EdgeAttnError("This model has no attention blocks to draw. Leave --image out to list its layers.")
    height, width = placement.resized_hw
    picture, panel = letterbox(bgr, (max(PANEL_SIDE * min(height, width) // width, 32), PANEL_SIDE))
    (rows, columns), inside = panel.resized_hw, panel.window
    grey = cv2.cvtColor(cv2.cvtColor(picture[inside], cv2.COLOR_BGR2GRAY), cv2.COLOR_GRAY2BGR)
    panels = [_captioned(picture, "input", f"seen at {size_hw[0]}x{size_hw[1]}")]
    for found in maps:
        values = cv2.resize(cv2.resize(found.values, size_hw[::-1])[placement.window], (columns, rows))
        low, high = float(values.min()), float(values.max())
        # A map that is all but even is drawn so.
        levels = (values - low) / max(high - low, 0.02 * high, 1e-12) * 255
        overlay = picture.copy()
        overlay[inside] = cv2.addWeighted(
            cv2.applyColorMap(levels.astype(np.uint8), cv2.COLORMAP_INFERNO), 0.65, grey, 0.35, 0
        )
        panels.append(
            _captioned(
                overlay, f"{found.path}  {found.kind}", f"{found.measure}: {low:.3f} (dark) to {high:.3f} (bright)"
            )
        )
    across = 2 if len(panels) in (2, 4) else 3
    panels += [np.full_like(panels[0], 255)] * (-len(panels) % across)
    return np.vstack([np.hstack(panels[start : start + across]) for start in range(0, len(panels), across)])


def _captioned(picture: np.ndarray, title: str, detail: str) -> np.ndarray:
    panel = cv2.copyMakeBorder(picture, CAPTION_HEIGHT, 4, 4, 4, cv2.BORDER_CONSTANT, value=(255, 255, 255))
    for text, y, size in (title, 19, 0.55), (detail, 38, 0.45):
        cv2.putText(panel, text, (6, y), cv2.FONT_HERSHEY_SIMPLEX, size, (30, 30, 30), 1, cv2.LINE_AA)
    return panel
