"""The one way in: weights, a config or both become a model, with what a user should know about it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from edgeattn.core.errors import EdgeAttnError
from edgeattn.core.names import read_names
from edgeattn.core.wording import few
from edgeattn.models.attention.ema import EfficientMultiheadAttention
from edgeattn.models.base import AttentionBlock
from edgeattn.models.config import Config, describes, expand, read_config
from edgeattn.models.head import BINS, V10Detect
from edgeattn.models.infer import class_outputs, forms_in, infer_config, likely_scales
from edgeattn.models.network import YOLO
from edgeattn.models.rebuild import rebuild
from edgeattn.models.registry import is_stock
from edgeattn.models.rows import build_model
from edgeattn.models.statistics import check_statistics
from edgeattn.models.stored import Stored
from edgeattn.models.transfer import Fit, transfer
from edgeattn.models.user_layers import UserLayers
from edgeattn.models.weights import read_weights


@dataclass
class Loaded:
    model: YOLO
    """In eval mode, FP32, on the CPU, not fused."""
    names: tuple[str, ...] = ()
    imgsz: int | None = None
    """The size it was trained at."""
    license: str = ""
    train_ap: float | None = None
    """The checkpoint's own AP50-95, in 0..1, if the model is still the one that scored it."""
    untrained: list[str] = field(default_factory=list)
    """Paths of the modules that the weights did not train; ["model"] without weights."""
    unused: list[str] = field(default_factory=list)
    """Paths of the stored modules that the config has no place for."""
    notes: list[str] = field(default_factory=list)
    """Lines to show the user."""
    rebuilt: bool = False
    """Whether other code trained the weights, so that the model is our reading of their structure."""
    confirmed: bool = False
    """Whether their BatchNorm statistics could test that reading, and agree with it."""


def load_model(
    weights: str | Path | None = None,
    config: str | Path | Mapping[str, Any] | None = None,
    *,
    scale: str | None = None,
    names: Sequence[str] | Mapping[int, str] | str | Path | None = None,
    classes: int | None = None,
    layers: Sequence[str | Path] = (),
    heads: int | None = None,
    training: bool = False,
) -> Loaded:
    """Load `weights` as they are, build `config` anew, or build `config` and fill it with the `weights` that fit.

    `names` must match the weights' class count, unless `classes` asks for a new one: then the head's class outputs
    start afresh. `layers` are Python files with the user's own classes. `heads` is the head count of
    EfficientMultiheadAttention in a state dict that comes without a config. For `training`, a model that the
    trainer cannot take is refused; otherwise, one that the checkpoint's BatchNorm statistics contradict is.
    """
    users, given = UserLayers(layers), read_names(names) if names is not None else None
    described = read_config(config) if config is not None else None
    saved = False
    if weights is not None:
        stored = read_weights(weights)
        own, saved = stored.names, stored.is_ours
        loaded = _with_weights(stored, described, scale, users, heads, training)
    elif described is not None:
        own = described.get("names")
        own = own if isinstance(own, list | tuple | dict) else None
        count = classes or len(given or own or ()) or described.get("nc", 80)
        loaded = Loaded(build_model(expand({**described, "nc": count}, scale), users), untrained=["model"])
        loaded.notes.append("No weights were given, so the whole model is untrained.")
    else:
        raise EdgeAttnError("There is nothing to load. Give weights (--weights), a config (--model) or both.")
    loaded.notes += users.review(loaded.model, saved)
    counts = {one.attention.num_heads for one in loaded.model.modules() if isinstance(one, EfficientMultiheadAttention)}
    if heads is not None and counts != {heads}:
        raise EdgeAttnError(
            f"--heads {heads} does not apply: the model "
            + (f"records {few(list(map(str, sorted(counts))))} heads" if counts else "has no built-in EMA module")
            + ". Leave it out; it is for a state dict without a config."
        )
    if training or classes not in (None, loaded.model.classes):
        _check_trainable(loaded.model)
    if classes is not None and classes != loaded.model.classes:
        _change_classes(loaded, classes)
        own = None
    _name_classes(loaded, given, own)
    return loaded


def _with_weights(
    stored: Stored, config: Config | None, scale: str | None, users: UserLayers, heads: int | None, training: bool
) -> Loaded:
    source: YOLO | None = None
    notes: list[str] = []
    if stored.layers:
        source, notes = rebuild(stored.layers, stored.sources, stored.config, users, stored.imgsz)
        if training:
            _check_trainable(source)
    facts: dict[str, Any] = {"imgsz": stored.imgsz, "license": stored.license, "rebuilt": not stored.is_ours}
    tested = not (training or stored.is_ours)  # Training fits the weights to whatever the layers compute.
    if source and tested:
        facts["confirmed"] = check_statistics(source, stored.imgsz)
    if source and (config is None or describes(config, scale, stored.config)):
        if config is None and scale and scale != (stored.config.get("scale") or scale):
            raise EdgeAttnError(f"These weights are scale {stored.config['scale']}, not {scale}. Leave the scale out.")
        notes += [f"Untrained: {few(stored.untrained)}."] if stored.untrained else []
        return Loaded(source, train_ap=stored.train_ap, untrained=stored.untrained, notes=notes, **facts)
    if not source and "model.0.conv.bias" in stored.tensors and "model.0.bn.bias" not in stored.tensors:
        raise EdgeAttnError("These weights were saved after fusing BatchNorm. Give the training run's own .pt file.")
    model, fit = _best_fit(config or infer_config(stored.tensors, heads), scale, stored, source, users)
    exact = not (fit.untrained or fit.unused or fit.changed)
    if config is None and not (exact and all(old == new for old, new in fit.moved.items())):
        raise EdgeAttnError(
            "These weights do not say how their layers connect, and they are not stock YOLOv10's"
            + (f" (see {few(fit.unused or fit.untrained)})" if not exact else "")
            + ". Give the YAML they were trained from with --model, or the training run's own .pt file."
        )
    if fit.share < 0.5:
        raise EdgeAttnError(
            f"Only {fit.share:.0%} of the weights fit this config at scale {model.config['scale'] or '1'}. "
            "Leave the scale out, or use weights of the same scale."
        )
    if not source:
        facts["confirmed"] = exact and tested and check_statistics(model, stored.imgsz)
        notes = [
            f"{type(block).__name__} is taken to compute: {block.arithmetic()} ({path})"
            for path, block in model.named_modules()
            if isinstance(block, AttentionBlock) and not is_stock(type(block))
        ]
        notes.append(
            "The file holds weights alone, so activations, head counts and BatchNorm's eps are taken to be those of "
            + ("the config." if config else f"stock YOLOv10{model.config['scale']}.")
            + " Early Ultralytics 8.4 releases trained SPPF without its first activation: for those, give the run's "
            "own .pt file."
        )
    untrained = list(dict.fromkeys([*fit.untrained, *fit.renumbered(stored.untrained)]))
    untrained += [path for line in fit.changed if (path := ".".join(line.split()[0].split(".")[:2])) not in untrained]
    ap = stored.train_ap if exact else None
    return Loaded(model, train_ap=ap, untrained=untrained, unused=fit.unused, notes=notes + fit.notes(), **facts)


def _best_fit(
    config: Config, scale: str | None, stored: Stored, source: YOLO | None, users: UserLayers
) -> tuple[YOLO, Fit]:
    classes, width = class_outputs(stored.tensors) or (config.get("nc", 80), None)
    scale = scale or config.get("scale")
    if (stem := stored.tensors.get("model.0.conv.weight")) is not None and stem.shape[1:2] == (1,):
        config = {**config, "channels": 1}
    tried = []
    for one in [scale] if scale else likely_scales(config, stored.tensors):
        model = build_model(expand({**config, "nc": classes}, one), users, forms_in(stored.tensors), width)
        tried.append((model, transfer(model, source.state_dict() if source else stored.tensors, source)))
    return max(tried, key=lambda pair: (pair[1].share, -len(pair[1].untrained)))


def _check_trainable(model: YOLO) -> None:
    if not isinstance(model.head, V10Detect) or model.head.bins != BINS or model.channels != 3:
        raise EdgeAttnError(
            "edgeattn trains YOLOv10 only: box detectors with its v10Detect head of 16 bins, on colour images. This is "
            f"another kind of model, for the {model.head.task} task. Train it with its own code and then deploy that "
            "checkpoint, or start from YOLOv10 weights or a config such as --model yolov10-cbam."
        )


def _change_classes(loaded: Loaded, classes: int) -> None:
    if classes < 1:
        raise EdgeAttnError(f"The class count is {classes}. It must be 1 or more.")
    model = loaded.model
    loaded.notes.append(f"The class outputs are untrained: the weights have {model.classes} classes, not {classes}.")
    model.head.reset_classes(classes, model.strides)
    model.eval().config = {**{key: value for key, value in model.config.items() if key != "names"}, "nc": classes}
    loaded.train_ap = None
    loaded.untrained = loaded.untrained + [
        f"model.{len(model.model) - 1}.{branch}.{level}.{len(model.head.cv3[level]) - 1}"
        for branch in ("cv3", "one2one_cv3")
        for level in range(len(model.strides))
    ]


def _name_classes(loaded: Loaded, given: list[str] | None, own: Any) -> None:
    count = loaded.model.classes
    if given and len(given) != count:
        raise EdgeAttnError(f"{len(given)} class names were given, and the model has {count} classes. Give {count}.")
    numbers = [str(index) for index in range(count)]
    names = given or (read_names(own) if isinstance(own, list | tuple | dict) and len(own) == count else numbers)
    if not given and names == numbers and loaded.untrained != ["model"]:
        coco = " The first YOLOv10 release was trained on COCO's 80." if count == 80 else ""
        loaded.notes.append(f"The classes have numbers, not names. Supply names with --names FILE.{coco}")
    loaded.names = tuple(names)
