import sys
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks import entries, sweep
from benchmarks.common import measure
from benchmarks.files import count
from benchmarks.race import Entry, Lap, agreement, race
from edgeattn import EdgeAttnError
from edgeattn.backends.cuda.driver import find_gpu
from tests.support.tiny import write_tiny

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks run on Linux")
BOX = [0, 0, 10, 10, 0.9, 1]


def test_a_process_is_charged_its_own_memory_only():
    ballast = np.ones(200 << 20, np.uint8)
    small, large = (measure(sys.executable, "-c", f"b'x' * ({size} << 20)").mebibytes for size in (1, 100))
    assert small < 50 < 100 < large < ballast.size >> 20


def test_a_failed_process_shows_what_it_printed():
    with pytest.raises(EdgeAttnError, match="ZeroDivisionError"):
        measure(sys.executable, "-c", "1 / 0")


def test_agreement_counts_both_sides_and_needs_something_to_compare():
    assert agreement([[BOX]], [[BOX, [50, 50, 60, 60, 0.3, 1]]], 0.9) == 1
    assert agreement([[BOX]], [[BOX, [50, 50, 60, 60, 0.9, 1]]], 0.9) == pytest.approx(2 / 3)
    assert agreement([[BOX]], [[[*BOX[:5], 2]]], 0.9) == agreement([[BOX]], [[]], 0.9) == 0
    for first, second in ([[]], [[]]), ([[BOX]], [[BOX], [BOX]]):
        with pytest.raises(EdgeAttnError):
            agreement(first, second, 0.9)


def test_entries_take_turns_and_the_first_lap_is_not_timed():
    order = []

    def entry(name):
        return Entry(name, lambda _: lambda: (order.append(name), Lap([len(order)], [[BOX]]))[1])

    first, _ = race([entry("a"), entry("b")], 2)
    assert "".join(order) == "ababba" and [lap.seconds for lap in first.laps] == [[3], [6]]


@pytest.mark.parametrize(("seconds", "summed"), [([1, 2, 3], [1.5, 2.5, 3.5]), ([6], [7.5])])
def test_a_sum_adds_the_engine_once_a_batch(monkeypatch, seconds, summed):
    monkeypatch.setattr(entries, "_engine_seconds", lambda _, count: [0.5] * count)
    engine = SimpleNamespace(info=SimpleNamespace(batch=2))
    assert entries._with_engine(Lap(seconds, [[]] * 5), engine).seconds == summed


def test_multiply_adds_are_counted(tmp_path):
    counts = count(write_tiny(tmp_path / "m.onnx"))
    assert (counts.multiply_adds, counts.int8_share) == (64 * 64 * 3 * 3, 0)


@pytest.mark.skipif(find_gpu() is not None, reason="the tiny detector is not a graph that `build` takes")
def test_the_sweep_runs_the_cases_that_are_chosen(inputs, capsys):
    assert sweep.main([*inputs.options, "--frames=3", "--small", "--cases", "detect/*-files-json", "api/call*"]) == 0
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[2:] if line.startswith("|")]
    assert [row[0] for row in rows] == ["| detect/10-files-json", "| api/call-480p-arrays"]
    assert all(float(cell.strip(" |")) > 0 for row in rows for cell in row[1:])
