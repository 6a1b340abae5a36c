"""Summarising a PyTorch model as it would be deployed."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from edgeattn.core.errors import EdgeAttnError
from edgeattn.diagnostics.inspection.summary import Layer, Summary, attention_fact, attention_in, classes_fact
from edgeattn.models.load import Loaded
from edgeattn.models.network import Flow

MAX_SIDE = 4096


class _MultiplyAdds(TorchFunctionMode):
    """PyTorch's own counter imports its compiler, which takes longer than all the rest."""

    total = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "")
        if name in ("conv1d", "conv2d", "linear"):
            self.total += result.numel() * args[1][0].numel()
        elif name == "conv_transpose2d":
            self.total += args[0].numel() * args[1][0].numel()
        elif name in ("matmul", "__matmul__", "bmm"):
            self.total += result.numel() * args[0].shape[-1]
        elif name == "multi_head_attention_forward":
            query, key = args[:2]
            self.total += 2 * ((query.numel() + key.numel()) * query.shape[-1] + query.numel() * len(key))
        return result


def input_size(loaded: Loaded, size_hw: tuple[int, int] | None) -> tuple[int, int]:
    """The size asked for, or else the trained one or 640, rounded up to what the model takes."""
    stride = max(loaded.model.strides)
    height, width = (-(-side // stride) * stride for side in size_hw or (loaded.imgsz or 640,) * 2)
    if min(height, width) < 1 or max(height, width) > MAX_SIDE:
        raise EdgeAttnError(f"Cannot inspect at {height}x{width}. Give an --imgsz from {stride} to {MAX_SIDE}.")
    return height, width


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


@torch.no_grad()
def summarise_model(loaded: Loaded, size_hw: tuple[int, int] | None = None) -> Summary:
    model, (height, width) = loaded.model, input_size(loaded, size_hw)
    blocks, flow, layers = model.attention_blocks(), Flow(torch.zeros(1, model.channels, height, width)), []
    for index, (stored, deployed, source) in enumerate(
        zip(model.model, model.fuse().model, model.sources, strict=True)
    ):
        with _MultiplyAdds() as counter:
            y = flow.run(deployed, source)
        name, reads = f"model.{index}", "" if source == -1 else str(source).strip("[]")
        output = "x".join(map(str, y.shape[1:])) if isinstance(y, Tensor) else ""
        kind = type(stored).__name__
        layers.append(Layer(name, kind, attention_in(name, blocks), reads, output, _count(deployed), 2 * counter.total))
    summary = Summary({}, layers, loaded.notes)
    summary.facts = {
        "Task": "" if model.head.task == "detect" else model.head.task,
        "Scale": str(model.config.get("scale") or ""),
        "Classes": classes_fact(loaded.names),
        "Strides": ", ".join(map(str, model.strides)),
        "Head": "needs NMS" if model.head.nms else "NMS-free",
        "Input": "one channel" if model.channels == 1 else "",
        "Attention": attention_fact(blocks),
        "Parameters": f"{summary.parameters:,} deployed, {_count(model):,} in training",
        "GFLOPs": f"{summary.flops / 1e9:.2f} at {height}x{width}",
        "Precision": "fp32",
        "Trained at": f"{loaded.imgsz} px" if loaded.imgsz else "",
        "Own AP50-95": f"{100 * loaded.train_ap:.1f}" if loaded.train_ap else "",
        "Licence": loaded.license,
    }
    return summary
