"""What a weights file holds, whatever its format."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from edgeattn.models.network import Source
from edgeattn.models.tree import OURS, Node


@dataclass
class Stored:
    tensors: dict[str, Tensor]
    """Keyed `model.<layer>.<path>`."""
    layers: list[Node] = field(default_factory=list)
    """Empty where the file has weights alone."""
    sources: list[Source] = field(default_factory=list)
    config: dict[str, Any] = field(default_factory=dict)
    names: Any = None
    imgsz: int | None = None
    license: str = ""
    train_ap: float | None = None
    untrained: list[str] = field(default_factory=list)

    @property
    def is_ours(self) -> bool:
        """Whether edgeattn saved it."""
        return any(layer.origin == OURS for layer in self.layers)

    @classmethod
    def from_layers(cls, layers: list[Node], **rest: Any) -> "Stored":
        tensors = {key: t for index, layer in enumerate(layers) for key, t in layer.tensors(f"model.{index}").items()}
        return cls(tensors, layers, **rest)
