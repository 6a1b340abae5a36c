"""Gather-excite (Hu et al., NeurIPS 2018), in the global form without parameters that DCANet uses."""

from torch import Tensor

from edgeattn.models.attention.gated import CHANNELS, Connectable, Link
from edgeattn.models.base import average
from edgeattn.models.registry import register


@register(rows=True)
class GE(Connectable):
    formula = "Y = X sigmoid(avg X)"

    def __init__(self, channels: int) -> None:
        super().__init__()

    def attend(self, x: Tensor, link: Link) -> tuple[Tensor, list[Tensor]]:
        summary = average(x)
        gate = link(CHANNELS, summary).sigmoid()
        return x * gate, [gate * summary]
