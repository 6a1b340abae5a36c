"""The convolutional block attention module (Woo et al., ECCV 2018, arXiv:1807.06521), with the authors' keys."""

from typing import Any, ClassVar

from torch import Tensor, cat, nn

from edgeattn.core.errors import EdgeAttnError
from edgeattn.models.attention.gated import CHANNELS, SPACE, Connectable, Link, on_channels
from edgeattn.models.base import OPEN_GATE, Block, average, check_choice, reduced, start_constant
from edgeattn.models.blocks import Conv
from edgeattn.models.registry import register

ORDERS = ("channel_first", "spatial_first", "parallel")


def average_and_max(x: Tensor) -> Tensor:
    """Both pools as one [B, C, 2, 1] map, so that the shared MLP runs once."""
    return cat([average(x), x.amax((2, 3), keepdim=True)], 2)


def name_arguments(values: list[Any]) -> dict[str, Any]:
    """Forks disagree on the order of CBAM's arguments, but kernels are odd and reductions even."""
    named = {
        "order" if isinstance(value, str) else "kernel" if value % 2 and value > 1 else "reduction": value
        for value in values
    }
    if len(named) < len(values):
        raise EdgeAttnError("Its arguments are unclear. Name them, as in [{reduction: 16, kernel: 7}].")
    return named


def spatial_conv(kernel: int) -> nn.Conv2d:
    if kernel % 2 == 0:
        raise EdgeAttnError(f"The kernel is {kernel}. Use an odd size.")
    return nn.Conv2d(2, 1, kernel, padding=kernel // 2, bias=False)


@register("ChannelGate")
class ChannelGate(Block):
    parts = ("mlp.1", "mlp.3")
    settings: ClassVar = {"pool_types": ("avg", "max")}

    def __init__(self, channels: int, reduction: int) -> None:
        super().__init__()
        hidden, self.pool_types = reduced(channels, reduction), ("avg", "max")
        self.mlp = nn.Sequential(nn.Flatten(), nn.Linear(channels, hidden), nn.ReLU(), nn.Linear(hidden, channels))
        start_constant(self.mlp[3], OPEN_GATE / 2)

    def restored(self) -> None:
        if sorted(self.pool_types) != ["avg", "max"]:
            raise ValueError(f"it pools by {self.pool_types}")
        self.pool_types = ("avg", "max")

    def forward(self, x: Tensor) -> Tensor:
        return x * self.logits(average_and_max(x)).sigmoid()

    def logits(self, summary: Tensor) -> Tensor:
        return on_channels(self.mlp, summary).sum(2, keepdim=True)


@register("Flatten")
class StoredFlatten(Block):
    """The authors' own Flatten. The MLP runs on NCHW maps here, so there is nothing to do."""

    only_inside = "ChannelGate"

    def forward(self, x: Tensor) -> Tensor:
        return x


@register("BasicConv")
class NormedConv(Conv):
    parts = ("conv", "bn")
    optional_parts = ("act",)
    only_inside = "SpatialGate"
    formula = ""

    def restored(self) -> None:
        self.act = nn.Identity()


@register("SpatialGate")
class SpatialGate(Block):
    parts = ("spatial.conv", "spatial.bn")
    implied = ("ChannelPool",)

    def __init__(self, kernel: int) -> None:
        super().__init__()
        self.spatial = NormedConv(2, 1, activate=False)
        self.spatial.conv, self.spatial.bn = spatial_conv(kernel), nn.BatchNorm2d(1, momentum=0.01)
        start_constant(self.spatial.bn, OPEN_GATE)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.spatial(max_and_mean(x)).sigmoid()


def max_and_mean(x: Tensor) -> Tensor:
    return cat([x.amax(1, keepdim=True), x.mean(1, keepdim=True)], 1)


@register("CBAM", rows=True, mark="ChannelGate.mlp.1.weight")
class CBAM(Connectable):
    """Both gates start nearly open. The parallel form is reconstructed from the paper's description."""

    parts = ("ChannelGate.mlp", "SpatialGate.spatial")
    settings: ClassVar = {"order": ORDERS[0]}
    variants: ClassVar = {"": {}, **{order: {"order": order} for order in ORDERS[1:]}}
    formula = "the paper's CBAM: gates sigmoid(MLP(avg) + MLP(max)) and sigmoid(bn(conv([max, mean]))), no residual"
    name_arguments = staticmethod(name_arguments)

    def __init__(self, channels: int, reduction: int = 16, kernel: int = 7, order: str = ORDERS[0]) -> None:
        super().__init__()
        check_choice("order", order, ORDERS)
        self.order = order
        self.ChannelGate, self.SpatialGate = ChannelGate(channels, reduction), SpatialGate(kernel)
        if order == "parallel":  # The two logits add up.
            start_constant(self.SpatialGate.spatial.bn)

    def restored(self) -> None:
        if self.order not in ORDERS:
            raise ValueError(f"its order is {self.order!r}")

    def arithmetic(self) -> str:
        return f"{self.formula}, {self.order.replace('_', ' ')}"

    def forward(self, x: Tensor) -> Tensor:
        if self.order == "channel_first":
            return self.SpatialGate(self.ChannelGate(x))
        return super().forward(x)

    def attend(self, x: Tensor, link: Link) -> tuple[Tensor, list[Tensor]]:
        carried, logits = [x, x], []
        for chain in (SPACE, CHANNELS) if self.order == "spatial_first" else (CHANNELS, SPACE):
            summary = max_and_mean(x) if chain == SPACE else average_and_max(x)
            transform = self.SpatialGate.spatial if chain == SPACE else self.ChannelGate.logits
            logits.append(transform(link(chain, summary)))
            gate = logits[-1].sigmoid()
            carried[chain] = gate * (summary if chain == SPACE else summary[:, :, :1])
            x = x if self.order == "parallel" else x * gate
        return x * (logits[0] + logits[1]).sigmoid() if self.order == "parallel" else x, carried
