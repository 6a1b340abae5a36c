"""Importing OpenVINO without its telemetry."""

import os
import platform
import sys
import threading
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from edgeattn.core.errors import EdgeAttnError

# All of OpenVINO's telemetry is in its model converter, which reports being imported and which `openvino` imports.
_CONVERTER = "openvino.tools.ovc"
FORKED = "This process was forked after OpenVINO had started its threads. Fork before the first detection."
_importing = threading.Lock()
_inherited = False


def installation() -> Path | None:
    """The file that importing OpenVINO would run."""
    spec = find_spec("openvino")
    return Path(spec.origin) if spec and spec.origin else None


def obstacle() -> str:
    """Why OpenVINO cannot run in this process, with the remedy, or "" if it can. This imports nothing."""
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return "edgeattn uses OpenVINO only on x86 processors. Use device cpu."
    if not installation():
        return "OpenVINO is not installed. Install it with `pip install openvino`, or use device cpu."
    return FORKED if _inherited else ""


def inherited() -> bool:
    """Whether this process has OpenVINO from its parent, and so lacks its threads."""
    return _inherited


def load_openvino() -> Any:
    with _importing:
        if "openvino" in sys.modules:
            return import_module("openvino")
        sys.modules[_CONVERTER] = None  # type: ignore[assignment]  # Its import now fails, which OpenVINO allows.
        try:
            ov = import_module("openvino")
        except (ImportError, OSError) as error:
            raise EdgeAttnError(
                f"OpenVINO does not load: {error}. Mend it with `pip install --force-reinstall openvino`."
            ) from error
        finally:
            del sys.modules[_CONVERTER]
        vars(ov).setdefault("__getattr__", _converter_on_demand)
        return ov


def _converter_on_demand(name: str) -> Any:
    """A program that converts models itself gets the converter as it would without edgeattn."""
    if name != "convert_model":
        raise AttributeError(f"module 'openvino' has no attribute {name!r}")
    return import_module(_CONVERTER).convert_model


@cache
def core() -> Any:
    return load_openvino().Core()


def _after_fork() -> None:
    global _inherited
    _inherited = "openvino" in sys.modules or _importing.locked()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
