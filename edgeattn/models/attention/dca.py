"""Deep connected attention (Ma et al., arXiv:2007.05099): each block also sees the attention of the one before.

This follows the paper's equations. The authors' released blocks mix differently and never reduce to the plain block.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from edgeattn.models.attention.cbam import CBAM
from edgeattn.models.attention.gated import CHANNELS, Connectable
from edgeattn.models.attention.gc import GC
from edgeattn.models.attention.ge import GE
from edgeattn.models.attention.se import SE
from edgeattn.models.attention.sk import SK
from edgeattn.models.base import AttentionBlock, check_choice
from edgeattn.models.registry import register

BLOCKS: dict[str, Any] = {"SE": SE, "GE": GE, "GC": GC, "SK": SK, "CBAM": CBAM}
CONNECTIONS = ("direct", "weighted", "softmax")
MATCHERS = ("linear", "bottleneck")
LEAST_SUM = 1e-2
"""The weighted connection is singular at u + v = 0, so its divisor is kept this far from zero."""


def connect(u: Tensor, v: Tensor, connection: str) -> Tensor:
    """Each is rearranged to have no square or exponential, which would overflow in FP16."""
    if connection == "softmax":
        return v + (u - v) * (u - v).sigmoid()
    total = u + v
    if connection == "weighted":
        return total - 2 * u * (v / torch.where(total < 0, total.clamp(max=-LEAST_SUM), total.clamp(min=LEAST_SUM)))
    return total


@register(rows=True)
class DCA(AttentionBlock):
    """Takes and returns the attention being handed on; a model passes it from each DCA layer to the next.

    `previous` is the width of the block before, None for the first. With the starting alpha=1 and beta=0, direct and
    weighted connections equal the plain block.
    """

    parts = ("block",)
    optional_parts = ("alpha", "beta", "match")
    settings: ClassVar = {"connection": ...}
    formula = "its block, transforming f(alpha G, beta T) for its own summary G and the previous block's attention T"
    variants: ClassVar = {
        **{name.lower(): {"block": name} for name in BLOCKS},
        **{f"se-{connection}": {"block": "SE", "connection": connection} for connection in CONNECTIONS[1:]},
        "se-bottleneck": {"block": "SE", "matcher": "bottleneck"},
    }

    def __init__(
        self,
        channels: int,
        block: str = "SE",
        connection: str = "direct",
        matcher: str = "linear",
        previous: int | None = None,
        **arguments: Any,
    ) -> None:
        super().__init__()
        check_choice("DCA block", block, BLOCKS)
        check_choice("connection", connection, CONNECTIONS)
        check_choice("matcher", matcher, MATCHERS)
        self.connection = connection
        self.block: Connectable = BLOCKS[block](channels, **arguments)
        if previous is not None:
            chains = 2 if block == "CBAM" else 1
            self.alpha, self.beta = nn.Parameter(torch.ones(chains)), nn.Parameter(torch.zeros(chains))
            self.match = nn.Identity() if previous == channels else _channel_matcher(previous, channels, matcher)

    def forward(self, x: Tensor, carried: Sequence[Tensor] = ()) -> tuple[Tensor, list[Tensor]]:
        def link(chain: int, summary: Tensor) -> Tensor:
            if chain >= len(carried) or not hasattr(self, "alpha"):
                return summary
            matched = self.match(carried[chain]) if chain == CHANNELS else _resized(carried[chain], summary)
            return connect(self.alpha[chain] * summary, self.beta[chain] * matched, self.connection)

        return self.block.attend(x, link)


def _channel_matcher(previous: int, channels: int, matcher: str) -> nn.Sequential:
    widths = [previous, channels] if matcher == "linear" else [previous, max(channels // 16, 2), channels]
    layers: list[nn.Module] = []
    for before, after in pairwise(widths):
        layers += [nn.Conv2d(before, after, 1), nn.LayerNorm([after, 1, 1]), nn.ReLU()]
    return nn.Sequential(*layers)


def _resized(carried: Tensor, like: Tensor) -> Tensor:
    """Average pooling down the backbone; repetition up the neck, where the paper never goes."""
    before, after = int(carried.shape[2]), int(like.shape[2])
    if before < after:
        return F.interpolate(carried, scale_factor=after // before)
    return F.avg_pool2d(carried, before // after) if before > after else carried
