"""The global context block (Cao et al., GCNet, 2019)."""

from torch import Tensor, nn

from edgeattn.models.attention.gated import CHANNELS, Connectable, Link
from edgeattn.models.base import reduced, start_constant
from edgeattn.models.registry import register


@register(rows=True)
class GC(Connectable):
    """It starts as the identity."""

    parts = ("conv_mask", "channel_add_conv")
    formula = "Y = X + channel_add_conv(the average of X weighted by softmax(conv_mask(X)))"

    def __init__(self, channels: int, reduction: int = 16) -> None:
        super().__init__()
        hidden = reduced(channels, reduction)
        self.conv_mask = nn.Conv2d(channels, 1, 1)
        self.channel_add_conv = nn.Sequential(
            nn.Conv2d(channels, hidden, 1), nn.LayerNorm([hidden, 1, 1]), nn.ReLU(), nn.Conv2d(hidden, channels, 1)
        )
        start_constant(self.channel_add_conv[3])

    def attend(self, x: Tensor, link: Link) -> tuple[Tensor, list[Tensor]]:
        batch, _, height, width = x.shape
        weights = self.conv_mask(x).reshape(batch, 1, 1, -1).softmax(3).reshape(batch, 1, height, width)
        context = self.channel_add_conv(link(CHANNELS, (x * weights).sum((2, 3), keepdim=True)))
        return x + context, [context]
