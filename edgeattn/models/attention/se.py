"""Squeeze-and-excitation (Hu et al., CVPR 2018)."""

from torch import Tensor, nn

from edgeattn.models.attention.gated import CHANNELS, Connectable, Link, on_channels
from edgeattn.models.base import OPEN_GATE, average, reduced, start_constant
from edgeattn.models.registry import register


@register("SE", "SELayer", "SEAttention", rows=("SE", "SELayer", "SEAttention"))
class SE(Connectable):
    """The gate starts nearly open."""

    parts = ("fc.0.weight", "fc.2.weight", "fc.3")
    implied = ("AdaptiveAvgPool2d",)
    formula = "Y = X fc(avg X)"

    def __init__(self, channels: int, reduction: int = 16) -> None:
        super().__init__()
        hidden = reduced(channels, reduction)
        self.fc = nn.Sequential(nn.Linear(channels, hidden), nn.ReLU(), nn.Linear(hidden, channels), nn.Sigmoid())
        start_constant(self.fc[2], OPEN_GATE)

    def attend(self, x: Tensor, link: Link) -> tuple[Tensor, list[Tensor]]:
        summary = average(x)
        gate = on_channels(self.fc, link(CHANNELS, summary))
        return x * gate, [gate * summary]
