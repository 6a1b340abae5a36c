"""edgeattn's own checkpoints: safetensors files that also hold the model's structure."""

import json
from collections.abc import Sequence
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from edgeattn.core.errors import EdgeAttnError
from edgeattn.core.files import write_atomic
from edgeattn.core.memory import check_memory
from edgeattn.models.config import check_format
from edgeattn.models.network import YOLO
from edgeattn.models.pickles import layer_tensors
from edgeattn.models.stored import Stored
from edgeattn.models.tree import Node

KEY = "edgeattn"
FORMAT = 1
_HALF_MAX = 65504


def save_checkpoint(
    path: str | Path,
    model: YOLO,
    names: Sequence[str],
    *,
    imgsz: int | None = None,
    license: str = "",
    train_ap: float | None = None,
    untrained: Sequence[str] = (),
    half: bool = False,
) -> None:
    """Write a file from which `load_model` restores `model`. `half` stores parameters in FP16 where they fit."""
    if model.fused:
        raise EdgeAttnError("A fused model is for inference only. Save the model that fuse() was called on.")
    if len(names) != model.classes:
        raise EdgeAttnError(f"The model has {model.classes} classes and {len(names)} names. Give a name for each.")
    layers = [Node.of(layer) for layer in model.model]
    tensors = {}
    for key, tensor in Stored.from_layers(layers).tensors.items():
        # Variances stay FP32: small ones would lose most of their digits.
        narrow = half and tensor.is_floating_point() and tensor.dim() > 1 and bool((tensor.abs() < _HALF_MAX).all())
        tensors[key] = (tensor.half() if narrow else tensor).cpu().contiguous().clone()
    record = {
        "format": FORMAT,
        "names": list(names),
        "imgsz": imgsz,
        "license": license,
        "train_ap": train_ap,
        "untrained": list(untrained),
        "config": model.config,
        "sources": model.sources,
        "layers": [layer.outline() for layer in layers],
    }
    write_atomic(Path(path), save(tensors, {KEY: json.dumps(record, separators=(",", ":"))}))


def read_safetensors(path: Path) -> Stored:
    """Read one of our checkpoints, or anyone's bare weights."""
    try:
        with safe_open(path, "pt") as file:
            tensors, text = {key: file.get_tensor(key) for key in file.keys()}, (file.metadata() or {}).get(KEY)  # noqa: SIM118
        if text is None:
            return Stored(layer_tensors(tensors, path))
        record = json.loads(text)
        check_format(record["format"], FORMAT, path)
        layers = [Node.from_outline(one, tensors, f"model.{index}") for index, one in enumerate(record["layers"])]
        facts = ("sources", "config", "names", "imgsz", "license", "train_ap", "untrained")
        return Stored.from_layers(layers, **{name: record[name] for name in facts})
    except (
        SafetensorError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        RuntimeError,
        OSError,
        MemoryError,
    ) as error:
        check_memory(error, f"reading {path}")
        raise EdgeAttnError(f"{path} is cut short or damaged ({error}). Copy or download it again.") from error
