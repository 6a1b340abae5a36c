"""A process that is forked after a detector was made, as by gunicorn's --preload. Each case is a process of its own."""

import subprocess
import sys

import pytest

from tests.support.media import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks")

PROGRAM = """
import os, signal, sys, threading
from pathlib import Path
import pytest
from edgeattn import Detector, EdgeAttnError
from tests.support.standin import Standin
from tests.support.tiny import picture, tiny_model

model, frame = Path(sys.argv[1]), picture(red=(10, 20, 60, 80))
if model.suffix == ".engine":
    Standin(pytest.MonkeyPatch()).write_engine(model, tiny_model())
detector = Detector(model)
detector(frame)
lent, release = threading.Barrier(detector.concurrency + 1), threading.Event()

def hold():
    with detector.runner.lane(True):
        lent.wait()
        release.wait()

for _ in range(detector.concurrency):
    threading.Thread(target=hold).start()
lent.wait()
if not os.fork():
    signal.alarm(30)
    for attempt in (lambda: detector, lambda: Detector(model)):
        try:
            print(len(attempt()(frame)))
        except EdgeAttnError as error:
            print(error)
    if sys.argv[2] == "close":
        detector.close()
    sys.exit()
status = os.wait()[1]
release.set()
print("parent", status, len(detector(frame)))
"""


def fork(model, ending):
    command = [sys.executable, "-c", PROGRAM, model, ending]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=90, check=True).stdout.splitlines()


@pytest.mark.parametrize("ending", ["close", "exit"])
def test_a_child_detects_on_the_cpu_and_ends(model, ending):
    assert fork(model, ending) == ["1", "1", "parent 0 1"]


def test_a_child_is_told_that_cuda_does_not_survive(tmp_path):
    *child, parent = fork(tmp_path / "m.engine", "close")
    assert parent == "parent 0 1" and ["--preload" in line for line in child] == [True, True]
