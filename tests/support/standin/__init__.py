"""A CUDA driver and a TensorRT that need no GPU and fail on any misuse.

Import the `standin` fixture into a test module or conftest. `standin.driver` and `standin.trt` are what the package
then imports; `standin.use("8.5.3.1")` or `standin.use("1.7.1.116", rtx=True)` swaps the TensorRT release.
"""

import gc
import sys

import pytest

from edgeattn.core.description.metadata import KEY
from tests.support.standin.driver import Driver
from tests.support.standin.tensorrt import make_module, make_plan

__all__ = ["make_plan", "standin"]


class Standin:
    def __init__(self, monkeypatch):
        self._monkeypatch = monkeypatch
        self.driver = Driver()
        monkeypatch.setitem(sys.modules, "cuda.bindings.driver", self.driver)
        self.use("10.3.0")

    def use(self, version, rtx=False):
        self.trt = make_module(self.driver, version, rtx)
        for name in ("tensorrt", "tensorrt_rtx", "tensorrt_lean"):
            self._monkeypatch.setitem(sys.modules, name, self.trt if name == self.trt.__name__ else None)
        return self.trt

    def write_engine(self, path, model, name=None, **options):
        """Save an ONNX model as a plan for this release, named as `edgeattn build` names it."""
        name = name or next((entry.value for entry in model.metadata_props if entry.key == KEY), "Unnamed Network 0")
        path.write_bytes(make_plan(model.SerializeToString(), name, **{"version": self.trt.__version__, **options}))
        return path


@pytest.fixture
def standin(monkeypatch):
    machine = Standin(monkeypatch)
    yield machine
    if machine.driver.leaks():
        gc.collect()
    assert not machine.driver.violations
    assert not machine.driver.leaks()
