"""Importing ONNX Runtime, unless that would bring the process down."""

import platform
import re
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from edgeattn.core.errors import EdgeAttnError
from edgeattn.core.system.machine import Machine

# On ARM Linux with cores off, these write past a table of the cores as they load. Some abort, and some crash later.
FIRST_UNSAFE, FIRST_MENDED = (1, 19), (1, 27)


def load_onnx_runtime() -> Any:
    """Call this also before importing a library that imports ONNX Runtime, as onnxsim does."""
    if "onnxruntime" not in sys.modules and (fault := cores_fault(Machine())):
        raise EdgeAttnError(f"ONNX Runtime {fault}. Install one that does not: pip install {requirement()}")
    return import_module("onnxruntime")


def has_cuda_provider() -> bool:
    """Whether this is onnxruntime-gpu. Its files tell that sooner than importing it would."""
    spec = find_spec("onnxruntime")
    return bool(spec and spec.origin and any(Path(spec.origin).parent.glob("capi/*onnxruntime_providers_cuda.*")))


def cores_fault(machine: Machine) -> str:
    """Why the installed release must not be imported on this machine, or "" if it may be."""
    if platform.machine() != "aarch64" or not machine.cores_off:
        return ""
    release = _installed_release()
    if not FIRST_UNSAFE <= release < FIRST_MENDED:
        return ""
    return "{}.{} crashes when CPU cores are switched off, and this machine has {} off".format(
        *release, machine.cores_off
    )


def requirement() -> str:
    """What to ask pip for on this machine, quoted for a shell. The package's own requirements say the same."""
    if platform.machine() != "aarch64":
        return "onnxruntime"
    return '"onnxruntime==1.18.1"' if sys.version_info < (3, 11) else '"onnxruntime>=1.27"'


def _installed_release() -> tuple[int, ...]:
    """From the file that an import would run: pip's records may name several builds, or none."""
    spec = find_spec("onnxruntime")
    source = Path(spec.origin).read_text("utf-8") if spec and spec.origin else ""
    found = re.search(r"""^__version__ = ["'](\d+)\.(\d+)""", source, re.MULTILINE)
    return tuple(map(int, found.groups())) if found else ()
