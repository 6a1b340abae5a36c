"""Fixtures that tests of several packages use."""

import pytest

from edgeattn import Detector
from tests.support.standin import standin
from tests.support.tiny import write_tiny

__all__ = ["standin"]


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("model") / "tiny.onnx")


@pytest.fixture
def detector(model):
    with Detector(model, device="cpu") as opened:
        yield opened


@pytest.fixture
def detect(cli, model, tmp_path, monkeypatch):
    """Run `edgeattn detect --source ARGS` in an empty folder."""
    monkeypatch.chdir(tmp_path)
    return lambda *args: cli("detect", "--engine", model, "--device", "cpu", "--source", *args)
