"""Reading `.pt` files as data. Each class or function that a pickle names is replaced by an inert stand-in."""

import re
import struct
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.serialization import get_unsafe_globals_in_checkpoint, safe_globals

from edgeattn.core.errors import EdgeAttnError
from edgeattn.core.memory import check_memory
from edgeattn.models.head.base import check_head
from edgeattn.models.stored import Stored
from edgeattn.models.tree import PROFILER_BUFFERS, Node, is_plain

YOLO_LICENSE = "AGPL-3.0"
_WEIGHTS_KEYS = ("ema", "model", "state_dict", "model_state_dict")


class _Inert:
    """Keeps what the pickle gives it and does nothing."""

    def __new__(cls, *args: Any, **kwargs: Any) -> "_Inert":
        return super().__new__(cls)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            vars(self).update(state)


class _Dtype(_Inert):
    def __init__(self, code: str, *flags: Any) -> None:
        self.code = code


def _scalar(dtype: Any, raw: bytes) -> Any:
    code = {"f8": "<d", "f4": "<f", "f2": "<e", "i8": "<q", "i4": "<i", "b1": "?"}.get(getattr(dtype, "code", ""))
    return struct.unpack(code, raw)[0] if code else None


_HARMLESS = {
    "numpy.dtype": _Dtype,
    "numpy.core.multiarray.scalar": _scalar,
    "numpy._core.multiarray.scalar": _scalar,
    "collections.defaultdict": lambda *_: {},
    "collections.deque": lambda *_: [],
    # The THU-MIG trainer saves with dill where that is installed, and dill spells built-in types this way.
    "dill._dill._load_type": lambda name: set if name == "set" else _Inert,
}


def _unpickle(path: Path) -> Any:
    try:
        names = get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
        stand_ins: list[Any] = []
        for name in names:
            module, _, kind = name.rpartition(".")
            stand_ins.append((_HARMLESS.get(name) or type(kind, (_Inert,), {"__module__": module}), name))
        with safe_globals(stand_ins), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged pickle can raise anything.
        check_memory(error, f"reading {path}")
        if blocked := re.search(r"GLOBAL (\S+) whose module \S+ is blocked", str(error)):
            raise EdgeAttnError(
                f"{path} asks to run {blocked[1]}, which no model needs. Nothing was run. Do not trust this file."
            ) from error
        if "TorchScript" in str(error):
            raise EdgeAttnError(f"{path} is a TorchScript export. Give the checkpoint it was made from.") from error
        raise EdgeAttnError(
            f"{path} is not a PyTorch checkpoint that can be read without running its code ({type(error).__name__}). "
            "If it is damaged, copy it again; otherwise give the folder of the code that trained it as --fork DIR."
        ) from error


def read_pickle(path: Path) -> Stored:
    content = _unpickle(path)
    record = content if isinstance(content, Mapping) else {}
    # An unfinished run has its averaged weights, the ones that were validated, under "ema".
    model = next((record[key] for key in _WEIGHTS_KEYS if isinstance(record.get(key), Mapping | _Inert)), content)
    try:
        stored = Stored(layer_tensors(model, path)) if isinstance(model, Mapping) else _from_module(model, path)
    except (AttributeError, TypeError, KeyError, RecursionError) as error:
        raise EdgeAttnError(f"{path} holds a damaged model ({error!r}). Save it again from training.") from error
    settings = record.get("train_args"), record.get("opt"), _entry(model, "args")  # YOLOv5 calls them "opt".
    size = next(filter(None, (_entry(one, "imgsz") for one in settings)), None)
    size = max(size) if isinstance(size, list | tuple) and size else size
    # Masks and keypoints have figures of their own. That of oriented boxes is by another overlap than ours.
    recorded = (_entry(record.get("train_metrics"), f"metrics/mAP50-95({kind})") for kind in "MPB")
    ap = None if _entry(settings[0], "task") == "obb" else next((x for x in recorded if x is not None), None)
    stored.imgsz = size if isinstance(size, int) else None
    stored.train_ap = ap if isinstance(ap, float) and ap > 0 else None
    stored.names = stored.names or record.get("names")
    stored.license = record["license"] if isinstance(record.get("license"), str) else stored.license
    return stored


def _entry(holder: Any, name: str) -> Any:
    return (holder if isinstance(holder, Mapping) else getattr(holder, "__dict__", {})).get(name)


def layer_tensors(state: Mapping[Any, Any], path: Path) -> dict[str, Tensor]:
    """A state dict keyed `model.<layer>.<path>`, whichever wrappers it was saved through."""
    pattern = re.compile(r"(?:(?:module|model|_orig_mod)\.)*(\d+\..+)")
    found = {
        f"model.{match[1]}": tensor
        for key, tensor in state.items()
        if isinstance(tensor, Tensor) and (match := pattern.fullmatch(str(key))) and not key.endswith(PROFILER_BUFFERS)
    }
    if not found:
        raise EdgeAttnError(
            f"{path} holds no YOLO weights: none is named like model.0.conv.weight. Give a YOLO checkpoint."
        )
    return found


def _from_module(model: Any, path: Path) -> Stored:
    # Unwrap DataParallel, torch.compile, weight averagers and the YOLO object itself.
    for _ in range(8):
        inside = {**getattr(model, "__dict__", {}), **(_entry(model, "_modules") or {})}
        inner = next((inside[key] for key in ("model", "module", "_orig_mod", "ema") if inside.get(key)), None)
        if inner is None or type(inner).__name__ == "Sequential":
            break
        model = inner
    layers = list((_entry(inner, "_modules") or {}).values())
    if not layers or any(_entry(layer, "f") is None for layer in layers):
        raise EdgeAttnError(f"{path} holds a {type(model).__name__}, not a YOLO model. Give a YOLO checkpoint.")
    nodes = [Node.of(layer) for layer in layers]
    check_head(nodes[-1].kind, path)
    config = _entry(model, "yaml")
    config = config if isinstance(config, dict) else {}
    sources = [_entry(layer, "f") for layer in layers]
    return Stored.from_layers(
        nodes,
        sources=[list(source) if isinstance(source, tuple) else source for source in sources],
        # "yaml_file" can be a folder on the trainer's machine.
        config={key: value for key, value in config.items() if is_plain({key: value}) and key != "yaml_file"},
        names=_entry(model, "names"),
        license=YOLO_LICENSE,
    )
