"""Efficient Multi-scale Attention (Ouyang et al., ICASSP 2023), which many forks call EMA."""

from typing import Any

from torch import Tensor, cat, nn

from edgeattn.models.base import OPEN_GATE, AttentionBlock, average, check_divides, start_constant
from edgeattn.models.registry import register


@register(
    "EMA",
    "EMA_attention",
    "EfficientMultiScaleAttention",
    rows=("MultiScaleAttention", "EMA_attention", "EfficientMultiScaleAttention"),
    mark="conv3x3.weight",
)
class MultiScaleAttention(AttentionBlock):
    """Groups of channels share weights, and each is gated by position. The gate starts nearly open."""

    parts = ("conv1x1", "conv3x3", "gn")
    implied = ("Softmax", "AdaptiveAvgPool2d")
    formula = "Efficient Multi-scale Attention (Ouyang et al.): each group U becomes U sigmoid(a.B + b.A), no residual"

    def __init__(self, channels: int, factor: int = 32) -> None:
        super().__init__()
        check_divides(factor, "groups", channels)
        width = channels // factor
        self.gn = nn.GroupNorm(width, width)
        self.conv1x1, self.conv3x3 = nn.Conv2d(width, width, 1), nn.Conv2d(width, width, 3, padding=1)
        start_constant(self.gn, OPEN_GATE)
        start_constant(self.conv3x3)

    @staticmethod
    def name_arguments(values: list[Any]) -> dict[str, Any]:
        """The authors' rows may hold an ignored `c2` before the factor."""
        return {"factor": values[-1]} if values and values[-1] is not None else {}

    def restored(self) -> None:
        if type(self.gn) is not nn.GroupNorm or self.gn.num_groups != self.gn.num_channels or not self.gn.affine:
            raise ValueError("its `gn` does not normalise each channel alone")

    def forward(self, x: Tensor) -> Tensor:
        height, width = x.shape[2:]
        groups = x.reshape(-1, self.gn.num_channels, height, width)
        lines = cat([groups.mean(3, keepdim=True), groups.mean(2, keepdim=True).transpose(2, 3)], 2)
        gates = self.conv1x1(lines).sigmoid()
        gated = groups * gates[:, :, :height] * gates[:, :, height:].transpose(2, 3)
        centred = gated - average(gated)  # Written out, since TensorRT 8.5 needs a plugin for GroupNorm.
        gain = self.gn.weight[:, None, None] / (average(centred * centred) + self.gn.eps).sqrt()
        normed = centred * gain + self.gn.bias[:, None, None]
        local = self.conv3x3(groups)
        # The average of a normalised channel is its bias.
        logits = self.gn.bias.softmax(0)[:, None, None] * local + average(local).softmax(1) * normed
        return (groups * logits.sum(1, keepdim=True).sigmoid()).reshape(x.shape)
