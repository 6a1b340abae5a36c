"""Two other modules that go by the name CBAM: Ultralytics' own, and the one that YOLO forks pass around."""

from torch import Tensor, cat, nn

from edgeattn.models.attention.cbam import average_and_max, name_arguments, spatial_conv
from edgeattn.models.base import OPEN_GATE, AttentionBlock, Block, average, reduced, start_constant
from edgeattn.models.registry import register


def _mean_and_max(x: Tensor) -> Tensor:
    return cat([x.mean(1, keepdim=True), x.amax(1, keepdim=True)], 1)


@register("ChannelAttention")
class UltralyticsChannelGate(AttentionBlock):
    parts = ("fc.weight", "act")
    implied = ("AdaptiveAvgPool2d",)
    formula = "Y = X act(fc(avg X))"

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.fc, self.act = nn.Conv2d(channels, channels, 1), nn.Sigmoid()
        start_constant(self.fc, OPEN_GATE)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.act(self.fc(average(x)))


@register("SpatialAttention")
class UltralyticsSpatialGate(AttentionBlock):
    parts = ("cv1.weight", "act")
    formula = "Y = X act(cv1([mean, max] over channels))"

    def __init__(self, kernel: int) -> None:
        super().__init__()
        self.cv1, self.act = spatial_conv(kernel), nn.Sigmoid()

    def forward(self, x: Tensor) -> Tensor:
        return x * self.act(self.cv1(_mean_and_max(x)))


@register("CBAM", rows=True, mark="channel_attention.fc.weight")
class UltralyticsCBAM(AttentionBlock):
    """Its channel gate has no max pool and no bottleneck. Its spatial gate has no bias, so cannot start open."""

    parts = ("channel_attention.fc", "spatial_attention.cv1")
    formula = "Ultralytics' CBAM: Y = spatial_attention(channel_attention(X)), no residual"
    name_arguments = staticmethod(name_arguments)

    def __init__(self, channels: int, kernel: int = 7) -> None:
        super().__init__()
        self.channel_attention = UltralyticsChannelGate(channels)
        self.spatial_attention = UltralyticsSpatialGate(kernel)

    def forward(self, x: Tensor) -> Tensor:
        return self.spatial_attention(self.channel_attention(x))


@register("CBAM", rows=True, mark="channel_attention.f1.weight")
class ForkCBAM(AttentionBlock):
    """Neither gate has a bias, so neither can start open."""

    parts = ("channel_attention.f1", "spatial_attention.conv")
    formula = "the forks' CBAM: gates sigmoid(MLP(avg) + MLP(max)), then sigmoid(conv([mean, max])), no residual"
    name_arguments = staticmethod(name_arguments)

    def __init__(self, channels: int, reduction: int = 16, kernel: int = 7) -> None:
        super().__init__()
        self.channel_attention, self.spatial_attention = ForkChannelGate(channels, reduction), ForkSpatialGate(kernel)

    def forward(self, x: Tensor) -> Tensor:
        x = x * self.channel_attention(x)
        return x * self.spatial_attention(x)


@register("ChannelAttention")
class ForkChannelGate(Block):
    parts = ("f1", "f2")
    optional_parts = ("relu",)
    implied = ("AdaptiveAvgPool2d", "AdaptiveMaxPool2d", "ReLU", "Sigmoid")
    only_inside = "ForkCBAM"

    def __init__(self, channels: int, reduction: int) -> None:
        super().__init__()
        hidden = reduced(channels, reduction)
        self.f1, self.relu = nn.Conv2d(channels, hidden, 1, bias=False), nn.ReLU()
        self.f2 = nn.Conv2d(hidden, channels, 1, bias=False)

    @classmethod
    def implies(cls, kinds: set[str]) -> bool:
        return super().implies(kinds) and ("AdaptiveAvgPool2d" in kinds) == ("AdaptiveMaxPool2d" in kinds)

    def restored(self) -> None:
        self.relu = getattr(self, "relu", nn.ReLU())

    def forward(self, x: Tensor) -> Tensor:
        return self.f2(self.relu(self.f1(average_and_max(x)))).sum(2, keepdim=True).sigmoid()


@register("SpatialAttention")
class ForkSpatialGate(Block):
    parts = ("conv",)
    implied = ("Sigmoid",)
    only_inside = "ForkCBAM"

    def __init__(self, kernel: int) -> None:
        super().__init__()
        self.conv = spatial_conv(kernel)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(_mean_and_max(x)).sigmoid()
