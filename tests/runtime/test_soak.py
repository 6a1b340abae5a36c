import subprocess
import sys

import pytest

from tests.support.media import ROOT

SOAK = """
import itertools, os, sys
from pathlib import Path
from edgeattn import Detector
from edgeattn.media.writers.json_lines import JsonLines
from tests.support.tiny import picture, write_tiny

def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

with Detector(write_tiny(sys.argv[1], size_hw=(16, 16)), device="cpu") as detector:
    lines = JsonLines(Path(os.devnull))
    for result in detector.stream(itertools.repeat(picture(24, 32, red=(4, 4, 20, 20)), 101_000)):
        lines.write(result)
        if result.index == 1000:
            before = resident()
    print(result.index, resident() - before)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_stays_flat_over_100_000_frames(tmp_path):
    command = [sys.executable, "-c", SOAK, tmp_path / "tiny.onnx"]
    last, growth = map(int, subprocess.check_output(command, cwd=ROOT, timeout=900).split())
    assert last == 100_999 and growth < 5e6
