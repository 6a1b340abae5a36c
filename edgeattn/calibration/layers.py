"""A layer as calibration ranks and reports it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise


@dataclass(frozen=True)
class Layer:
    """The convolutions that read one tensor."""

    convs: tuple[str, ...]
    work: float
    """Its share of the model's multiply-adds."""
    outputs: float
    """Its share of the values that the model's convolutions give."""
    harm: float | None
    """Its share of the expected error with every layer that can be in INT8. None if it cannot."""
    reason: str = ""
    """Why it is floating."""
    equalised: bool = False
    """Whether each channel of its input is stretched to fill INT8's range."""

    @property
    def int8(self) -> bool:
        return not self.reason

    @property
    def runs_in(self) -> str:
        return f"float: {self.reason}" if self.reason else "INT8" + ", equalised" * self.equalised

    @property
    def name(self) -> str:
        """The first convolution's module path, less the scopes that PyTorch's exporter repeats."""
        parts = self.convs[0].strip("/").split("/")
        path = [
            part
            for part, inner in pairwise(parts)
            if not inner.startswith(f"{part}.") and not re.fullmatch(r"conv|part\d", part)
        ]
        return "/".join(path or parts) + f" +{len(self.convs) - 1}" * (len(self.convs) > 1)


def int8_convs(layers: Iterable[Layer]) -> set[str]:
    return {conv for layer in layers if layer.int8 for conv in layer.convs}
