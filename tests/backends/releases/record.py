"""Write names.json: the names that each supported release of TensorRT and the CUDA bindings really has.

Run it with Python 3.10 on x86-64 Linux, with pip and gcc, after changing RELEASES:

    python3.10 tests/runtime/releases/record.py

It downloads about 700 MB. No GPU is needed: the bindings are imported over empty stand-ins for their libraries.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from importlib import import_module
from pathlib import Path

RELEASES = {
    "8.5": ("tensorrt==8.5.3.1", "tensorrt"),
    "10.3": ("tensorrt-cu12-bindings==10.3.0", "tensorrt_bindings"),
    "10.16": ("tensorrt-cu12-bindings==10.16.1.11", "tensorrt_bindings"),
    "11": ("tensorrt-cu12-bindings==11.4.0.106", "tensorrt_bindings"),
    "lean": ("tensorrt-lean-cu12-bindings==11.4.0.106", "tensorrt_lean_bindings"),
    "rtx": ("tensorrt-rtx-cu13-bindings==1.7.1.116", "tensorrt_rtx_bindings"),
    "cuda12.6": ("cuda-python==12.6.2.post1", "cuda.bindings.driver"),
    "cuda13": ("cuda-bindings==13.4.4 cuda-pathfinder", "cuda.bindings.driver"),
}
CUDA_CLASSES = ("CUDA_MEMCPY2D", "CUdevice_attribute", "CUmemorytype", "CUpointer_attribute", "CUstream")


def names_in(module_name):
    """Each public name and each member of a class. A CUDA function comes with its count of arguments."""
    module, cuda = import_module(module_name), module_name.startswith("cuda")
    for name, value in vars(module).items():
        if name.startswith("_"):
            continue
        if not cuda or name in ("CUDA_VERSION", "CUresult"):
            yield name
        elif name.startswith("cu") and callable(value) and hasattr(value, "__code__"):
            yield f"{name}/{value.__code__.co_argcount}"
        if isinstance(value, type) and (not cuda or name.startswith(CUDA_CLASSES)):
            yield name
            yield from (f"{name}.{member}" for member in dir(value) if not member.startswith("_"))


def record(requirements, module_name, folder):
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "-t", folder, *requirements], check=True)
    for library in list(folder.rglob("libnv*")):
        library.unlink()
    for bindings in folder.rglob("tensorrt*.so"):
        report = subprocess.check_output(["ldd", "-r", bindings], stderr=subprocess.STDOUT, text=True)
        symbols = set(re.findall(r"undefined symbol: (?!_?Py)(\w+)", report))
        source = "".join(f"int {symbol}(void) {{ return 0; }}" for symbol in symbols)
        for library in re.findall(r"(\S+) => not found", report):
            subprocess.run(["gcc", "-shared", "-xc", "-", "-o", folder / library], input=source, text=True, check=True)
    paths = {**os.environ, "PYTHONPATH": str(folder), "LD_LIBRARY_PATH": str(folder)}
    return subprocess.check_output([sys.executable, "-S", __file__, module_name], env=paths, text=True).split()


def main():
    releases_of = defaultdict(list)
    for release, (requirements, module_name) in RELEASES.items():
        with tempfile.TemporaryDirectory() as folder:
            for name in set(record(requirements.split(), module_name, Path(folder))):
                releases_of[name].append(release)
    groups = defaultdict(list)
    for name, releases in sorted(releases_of.items()):
        groups[" ".join(releases)].append(name)
    lines = (f"{json.dumps(releases)}: {json.dumps(' '.join(names))}" for releases, names in sorted(groups.items()))
    Path(__file__).with_name("names.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    if sys.argv[1:]:
        print(*names_in(sys.argv[1]))
    else:
        main()
