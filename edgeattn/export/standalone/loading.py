"""A checkpoint as a live model, made of the fork's own classes."""

from __future__ import annotations

import builtins
import inspect
import pathlib
import pickle
import re
import traceback
import types
from _compat_pickle import IMPORT_MAPPING, NAME_MAPPING
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from .layers import Refusal, reason
from .sources import Fork

_WEIGHTS_KEYS = ("ema", "model", "state_dict", "model_state_dict")
_COMMANDS = re.compile(r"(os|posix|nt|subprocess|socket|shutil|runpy)\.\w+|builtins\.(eval|exec|compile|open)")
_USE_PYTHON = "Give --python the Python of the environment that trained it."


class _Missing(nn.Module):
    """Stands for what cannot be imported. That does no harm to a loss or an optimiser."""

    cause: BaseException

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def __setstate__(self, state: Any) -> None:
        super().__init__()
        vars(self).update(state if isinstance(state, dict) else {})


def _pickle_module(fork: Fork) -> Any:
    known = {
        # A stored method is this call. It may be one that the class has since lost, and that inference never uses.
        "builtins.getattr": lambda holder, name, *default: getattr(holder, name, *default or [None]),
        # Where dill is installed, trainers save with it. This is all that it adds to an ordinary model.
        "dill._dill._load_type": lambda name: vars(builtins).get(name) or vars(types).get(name, _Missing),
    }
    found: dict[str, Any] = {}

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            module, name = NAME_MAPPING.get((module, name), (IMPORT_MAPPING.get(module, module), name))
            if _COMMANDS.fullmatch(full := f"{module}.{name}"):
                raise Refusal(f"The checkpoint asks to run {full}, which no model needs. Do not trust this file.")
            if module.startswith("pathlib"):  # Those of another system cannot be made here.
                return pathlib.PurePath
            if full not in found:
                try:
                    found[full] = known[full] if module == "builtins" and full in known else fork.find(module, name)
                except Exception as error:
                    found[full] = known.get(full) or type(name, (_Missing,), {"cause": error, "__module__": module})
            return found[full]

    module = types.ModuleType("pickle")
    vars(module).update(
        vars(pickle), Unpickler=Unpickler, load=lambda file, **options: Unpickler(file, **options).load()
    )
    vars(module)["found"] = found
    return module


def _explain(missing: list[Any], fork: Fork) -> str:
    where = fork.folder or "this Python's packages"
    for kind in missing:
        error, package = kind.cause, str(getattr(kind.cause, "name", "")).partition(".")[0]
        if isinstance(error, Refusal):
            return str(error)
        if isinstance(error, ModuleNotFoundError) and package != kind.__module__.partition(".")[0]:
            return f"The fork's code needs the package {error.name}, which this Python does not have. {_USE_PYTHON}"
        frames = [one for one in traceback.extract_tb(error.__traceback__) if one.name == "<module>"]
        if len(frames) > 1:  # The first is our own.
            at = f"{frames[-1].filename}:{frames[-1].lineno}"
            return f"Importing {kind.__module__} fails at {at} with {reason(error)}\n{_USE_PYTHON}"
    names = ", ".join(sorted({f"{kind.__module__}.{kind.__name__}" for kind in missing}))
    return (
        f"The checkpoint uses classes that are not in {where}: {names}.\nGive --fork the folder of the code that "
        "trained it, and --python that environment's Python if they come from a package."
    )


def _read(path: str, fork: Fork) -> Any:
    options: Any = {"weights_only": False} if "weights_only" in inspect.signature(torch.load).parameters else {}
    module = _pickle_module(fork)
    try:
        return torch.load(path, map_location="cpu", pickle_module=module, **options)
    except Refusal:
        raise
    except Exception as error:  # A damaged pickle can raise anything.
        if missing := [kind for kind in module.found.values() if hasattr(kind, "cause")]:
            raise Refusal(_explain(missing, fork)) from error
        raise Refusal(
            f"{path} cannot be read as a checkpoint ({reason(error)}). If it is damaged, copy it again. {_USE_PYTHON}"
        ) from error


def _build(config: str, fork: Fork) -> nn.Module:
    """The fork's own reading of a YAML file."""
    choices = (("ultralytics.nn.tasks", "DetectionModel"), ("models.yolo", "Model"))
    module, name = choices[bool(fork.folder and (fork.folder / "models" / "yolo.py").is_file())]
    try:
        return fork.find(module, name)(config)
    except Exception as error:
        remedy = _USE_PYTHON if isinstance(error, ImportError) else "Check that the fork itself can train that config."
        raise Refusal(f"The fork's {module}.{name} cannot build {config}: {reason(error)}\n{remedy}") from error


def _fill(model: nn.Module, state: Mapping[str, Any]) -> None:
    keys = {re.sub(r"^((module|model|_orig_mod)\.)*(?=\d)", "model.", key): value for key, value in state.items()}
    try:
        model.load_state_dict(keys)
    except RuntimeError as error:
        detail = " ".join(str(error).split())[:400]
        raise Refusal(f"The weights do not fit the config: {detail}\nGive the YAML of their training.") from error


def load(weights: str | None, config: str | None, fork: Fork) -> tuple[nn.Module, Mapping[str, Any]]:
    """The model in FP32 and eval mode, and the dictionary that it was stored in."""
    content = _read(weights, fork) if weights else {}
    record = content if isinstance(content, Mapping) else {}
    # An unfinished run has its averaged weights, the ones that were validated, under "ema".
    model = next((record[key] for key in _WEIGHTS_KEYS if isinstance(record.get(key), (Mapping, nn.Module))), content)
    if isinstance(model, Mapping) and config:
        state, model = model, _build(config, fork)
        if weights:
            _fill(model, state)
    elif config:
        raise Refusal(f"{weights} holds the whole model, which the fork runs as it is. Leave out --model.")
    if not isinstance(model, nn.Module):
        raise Refusal(f"{weights} holds no model, at most its weights. Give the YAML of their training with --model.")
    while inner := [child for key, child in model.named_children() if key in ("module", "_orig_mod", "ema")]:
        model = inner[0]
    model._modules.pop("criterion", None)
    if missing := [type(module) for module in model.modules() if isinstance(module, _Missing)]:
        raise Refusal(_explain(missing, fork))
    if fork.folder and not any(fork.holds(type(module)) for module in model.modules()):
        raise Refusal(
            f"{fork.folder} holds none of the checkpoint's classes, such as {type(model).__module__}."
            f"{type(model).__name__}. Give --fork the folder of the code that trained it, or `ultralytics` for the "
            "installed package."
        )
    for module in model.modules():
        _update(module)
    for parameter in model.float().parameters():
        parameter.requires_grad_(False)
    model.eval()
    return model, record


def _update(module: nn.Module) -> None:
    """Undo what saving in FP16, or with an earlier PyTorch, did to a layer."""
    for name, value in list(vars(module).items()):
        if isinstance(value, torch.Tensor):
            vars(module)[name] = value.detach().float() if value.dtype == torch.half else value.detach()
    for kind, name, default in ((nn.Upsample, "recompute_scale_factor", None), (nn.GELU, "approximate", "none")):
        if isinstance(module, kind):
            vars(module).setdefault(name, default)
