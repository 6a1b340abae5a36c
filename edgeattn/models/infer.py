"""What the names and shapes of weights prove about the model they came from."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from edgeattn.core.errors import EdgeAttnError
from edgeattn.models.config import Config, scales_of
from edgeattn.models.registry import LAYERS
from edgeattn.models.transfer import by_layer

_BEFORE_SPPF = 8


def forms_in(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """For each name that forks give to several modules, the one that these weights hold."""
    keys = {key for layer in by_layer(tensors).values() for key in layer}
    held = [entry for entry in LAYERS.values() if entry.mark in keys]
    found = {name: [one.make.__name__ for one in held if name in one.stored] for entry in held for name in entry.stored}
    return {name: forms[0] for name, forms in found.items() if len(forms) == 1}


def class_outputs(tensors: Mapping[str, Tensor]) -> tuple[int, int | None] | None:
    """The head's class count, and the width of the layer before if the class branch has one."""
    head = by_layer(tensors).popitem()[1]
    if "anchors" in head and "m.0.weight" in head:
        return len(head["m.0.weight"]) // head["anchors"].shape[1] - 5, None
    shapes = (t.shape for key, t in head.items() if re.fullmatch(r"(one2one_)?cv3\.0\.2\.weight", key))
    return next(((shape[0], shape[1]) for shape in shapes), None)


def likely_scales(config: Config, tensors: Mapping[str, Tensor]) -> list[str]:
    """The config's scales whose first layer could be the stored one; its first if none could."""
    scales, stem = scales_of(config), tensors.get("model.0.conv.weight")
    close = [
        name for name, (_, width, _) in scales.items() if stem is not None and -(-64 * width // 8) * 8 == len(stem)
    ]
    return close or list(scales)[:1]


def infer_config(tensors: Mapping[str, Tensor], heads: int | None) -> Config:
    """Stock YOLOv10, with the attention modules whose place the layer numbers prove. The caller checks the fit.

    A module before SPPF has one possible wiring. Elsewhere, later layers may read its input or its output.
    """
    layers = by_layer(tensors)
    if not any(key.startswith("one2one_cv2.") for key in layers[max(layers)]):
        raise EdgeAttnError(
            "These weights have no one-to-one head, so they are not YOLOv10's, and they do not say how their layers "
            "connect. Give the YAML they were trained from with --model, or the training run's own .pt file."
        )
    config: Config = {"base": "yolov10"}
    inserted = layers.get(_BEFORE_SPPF + 1, {})
    if module := next((name for name, entry in LAYERS.items() if entry.mark in inserted), None):
        config["insert"] = {_BEFORE_SPPF: {"module": module, **_arguments(inserted, heads)}}
    if module == "MultiScaleAttention" and (before := layers.get(_BEFORE_SPPF, {}).get("cv2.conv.weight")) is not None:
        config["insert"][_BEFORE_SPPF]["factor"] = len(before) // len(inserted["conv3x3.weight"])
    psa = layers.get(10 + bool(module), {})
    if "attn.attention.in_proj_weight" in psa:
        inner = {key.removeprefix("attn."): tensor for key, tensor in psa.items() if key.startswith("attn.")}
        ratio = len(psa["attn.upsample.weight"]) / len(psa["cv2.conv.weight"])
        config["replace"] = {10: {"module": "PSA_EMA", "ratio": ratio, **_arguments(inner, heads)}}
    return config


def _arguments(layer: Mapping[str, Tensor], heads: int | None) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, tensor in layer.items():
        if key == "downsample.weight":
            if heads is None:
                raise EdgeAttnError(
                    "These weights have EfficientMultiheadAttention, whose head count they do not show. Name the "
                    "config: --model yolov10-ema or yolov10-psa_ema for the recipe's 8 heads, or a copy with yours."
                )
            found |= {"heads": heads, "reduction_ratio": tensor.shape[1] // len(tensor)}
        elif key in ("ChannelGate.mlp.1.weight", "channel_attention.f1.weight"):
            found["reduction"] = tensor.shape[1] // len(tensor)
        elif key.lower().startswith("spatial") and tensor.dim() == 4:
            found["kernel"] = tensor.shape[-1]
    return found
