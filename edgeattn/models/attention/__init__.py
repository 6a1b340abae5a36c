"""The attention modules that a config can name. Importing one here puts it under the registry-wide tests."""

import re
from typing import Any

from torch import nn

from edgeattn.models.attention.area import A2C2f
from edgeattn.models.attention.cbam import CBAM
from edgeattn.models.attention.cbam_forms import ForkCBAM, UltralyticsCBAM
from edgeattn.models.attention.danet import ChannelSelfAttention, DANet, PositionAttention
from edgeattn.models.attention.dca import DCA
from edgeattn.models.attention.ema import PSA_EMA, EfficientMultiheadAttention
from edgeattn.models.attention.gc import GC
from edgeattn.models.attention.ge import GE
from edgeattn.models.attention.mhsa import MHSA
from edgeattn.models.attention.multi_scale import MultiScaleAttention
from edgeattn.models.attention.psa import C2PSA, PSA, C3k2
from edgeattn.models.attention.se import SE
from edgeattn.models.attention.sk import SK
from edgeattn.models.base import AttentionBlock
from edgeattn.models.registry import LAYERS

__all__ = [
    "C2PSA", "CBAM", "DCA", "GC", "GE", "MHSA", "PSA", "PSA_EMA", "SE", "SK", "A2C2f", "C3k2", "ChannelSelfAttention",
    "DANet", "EfficientMultiheadAttention", "ForkCBAM", "MultiScaleAttention", "PositionAttention", "UltralyticsCBAM",
]  # fmt: skip

REGISTRY: dict[str, type[AttentionBlock]] = {
    name: entry.make for name, entry in LAYERS.items() if name in entry.rows and issubclass(entry.make, AttentionBlock)
}
"""The part of the layer registry that a config's `insert` is for."""

VARIANTS: dict[str, dict[str, Any]] = {
    f"{name}-{label}" if label else name: {"module": name, **arguments}
    for name, module in REGISTRY.items()
    for label, arguments in module.variants.items()
}
"""Every distinct arithmetic, as an entry for a config's `insert`."""


def is_attention(layer: nn.Module) -> bool:
    """Users' own classes are known by their names."""
    kind = type(layer)
    by_name = not kind.__module__.startswith("edgeattn.") and re.search(
        "[Aa]tt(n|ention)|Att$|CBAM|EMA|PSA|MHSA", kind.__name__
    )
    return isinstance(layer, AttentionBlock) or bool(by_name)
