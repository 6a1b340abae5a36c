"""The detector: numbered layers, each fed by earlier ones, ending in the head."""

import copy
import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from edgeattn.core.description.metadata import InputLayout
from edgeattn.core.errors import EdgeAttnError
from edgeattn.core.memory import check_memory
from edgeattn.models.attention import DCA, is_attention
from edgeattn.models.base import is_ours
from edgeattn.models.blocks.conv import foldable
from edgeattn.models.head import Head

Source = int | list[int]
"""Where a layer's input comes from: a layer number, negative to count back, or a list of them."""
PROBE_SIZE = 128


class Flow:
    """One pass through the layers: their outputs so far, and the attention that DCA blocks hand on."""

    def __init__(self, x: Tensor) -> None:
        self.maps: list[Any] = [x]
        self.carried: list[Tensor] = []

    def gather(self, source: Source) -> Any:
        if isinstance(source, list):
            return [self.gather(one) for one in source]
        return self.maps[source if source < 0 else source + 1]

    def run(self, layer: nn.Module, source: Source) -> Any:
        if isinstance(layer, DCA):
            y, self.carried = layer(self.gather(source), self.carried)
        else:
            y = layer(self.gather(source))
        self.maps.append(y)
        return y


class YOLO(nn.Module):
    """Takes float NCHW in 0..1, RGB or grey, and gives the head's logits; see `Head`."""

    def __init__(
        self,
        layers: Sequence[nn.Module],
        sources: Sequence[Source],
        strides: Sequence[int],
        config: dict[str, Any],
        channels: int,
    ) -> None:
        super().__init__()
        self.model = nn.Sequential(*layers)
        self.sources, self.strides, self.config, self.channels = list(sources), tuple(strides), config, channels
        self._attention_before_folding: dict[str, str] | None = None

    @property
    def head(self) -> Any:
        return self.model[-1]

    @property
    def classes(self) -> int:
        return self.head.classes

    @property
    def input_layout(self) -> InputLayout:
        return "float_nchw_rgb" if self.channels == 3 else "float_nchw_grey"

    @property
    def fused(self) -> bool:
        return self._attention_before_folding is not None

    def has_users_layers(self) -> bool:
        return any(not type(one).__module__.startswith(("torch.", "edgeattn.")) for one in self.modules())

    def forward(self, x: Tensor) -> Any:
        flow = Flow(x)
        for layer, source in zip(self.model, self.sources, strict=True):
            y = flow.run(layer, source)
        return y

    def attention_blocks(self) -> dict[str, str]:
        """The path and class name of each outermost attention block."""
        return dict(self._attention_before_folding or _attention_in(self.model, "model"))

    def fuse(self) -> "YOLO":
        """A copy for inference only, with the same outputs from fewer and plainer operators."""
        deployed = copy.deepcopy(self).eval()
        deployed._attention_before_folding = self.attention_blocks()
        with torch.no_grad():
            deployed.model = nn.Sequential(*map(_fold, deployed.model))
        return deployed.eval().requires_grad_(False)


def _attention_in(module: nn.Module, path: str) -> Iterator[tuple[str, str]]:
    for name, child in module.named_children():
        if is_attention(child):
            yield f"{path}.{name}", type(child).__name__
        else:
            yield from _attention_in(child, f"{path}.{name}")


def _fold(module: Any) -> nn.Module:
    for name, child in list(module._modules.items()):
        if child is not None:
            setattr(module, name, _fold(child))
    if type(module) is nn.Sequential:
        for index, (conv, norm) in enumerate(pairwise(list(module))):
            if foldable(conv, norm):
                module[index], module[index + 1] = fuse_conv_bn_eval(conv, norm), nn.Identity()  # type: ignore
    return module.folded() if is_ours(type(module)) else module


class Assembly:
    """Collects layers while running a blank picture through them, which gives widths and strides and finds misfits."""

    def __init__(self, size: int = PROBE_SIZE, channels: int = 3) -> None:
        if channels not in (1, 3):
            raise EdgeAttnError(
                f"The model takes {channels} channels, and edgeattn reads grey and colour images only. Train it on one "
                "channel or three."
            )
        self.size, self.channels, self.flow = size, int(channels), Flow(torch.zeros(1, int(channels), size, size))
        self.layers: list[nn.Module] = []
        self.sources: list[Source] = []

    def inputs(self, source: Any) -> list[Tensor]:
        """The maps that the next layer would get."""
        index = len(self.layers)
        listed = source if isinstance(source, list) else [source]
        if not listed or not all(type(one) is int and -index - 1 <= one < index for one in listed):
            raise EdgeAttnError(f"Layer {index} reads from {source}. Give -1 or the numbers of earlier layers.")
        return self.flow.gather(listed)

    def add(self, layer: nn.Module, source: Source) -> None:
        maps = self.inputs(source)
        try:
            with torch.no_grad():
                y = self.flow.run(layer.eval(), source)
        except Exception as error:  # Users' layers can raise anything.
            check_memory(error, f"running layer {len(self.layers)} ({type(layer).__name__})")
            shapes = ", ".join("x".join(map(str, x.shape[1:])) for x in maps if isinstance(x, Tensor))
            remedy = (
                "A checkpoint keeps no functions or other objects, and `__init__` is not run: in your class, call the "
                "function in `forward` itself, or make the missing name a method."
                if isinstance(error, AttributeError)
                else "Check its arguments and the layers it reads from; if a fork changed this class, give "
                "the fork's folder as --fork DIR."
            )
            raise EdgeAttnError(
                f"Layer {len(self.layers)} ({type(layer).__name__}) fails on its input ({shapes}): {error}. {remedy}"
            ) from error
        if isinstance(y, Tensor) and y.dim() == 4 and not (y.numel() and max(y.shape[2:]) <= 4 * self.size):
            raise EdgeAttnError(
                f"Layer {len(self.layers)} ({type(layer).__name__}) gives a map that is empty, or over four times as "
                "wide or high as the image. Check its arguments."
            )
        self.layers.append(layer)
        self.sources.append(source)

    def finish(self, config: dict[str, Any]) -> YOLO:
        if not self.layers or not isinstance(self.layers[-1], Head):
            raise EdgeAttnError(
                "The last layer must be a v10Detect, Detect, Segment, Pose or OBB head. A head of your own must "
                "subclass edgeattn.models.head.V10Detect, or be run from its fork with --fork DIR."
            )
        strides = [2 ** round(math.log2(self.size / level[0].shape[2])) for level in self.flow.maps[-1]]
        return YOLO(self.layers, self.sources, strides, config, self.channels).eval()
