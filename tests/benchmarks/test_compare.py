import sys

import onnx
import pytest

from benchmarks import compare, entries
from benchmarks.files import Files
from benchmarks.race import Lap, Result
from benchmarks.rows import ROWS
from edgeattn.backends.cuda import driver as cuda
from tests.support.builder import install_builder
from tests.support.media import numbered, write_image

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks run on Linux")
SHORT = ["--rounds=1", "--frames=4", "--batches", "2", "--cpu-batches", "1"]


@pytest.fixture
def run(inputs, imitation, capsys):
    """Gives the exit status, the table's rows by title, and all of the Markdown."""

    def run(*rows, more=()):
        code = compare.main([*inputs.options, f"--calibration={inputs.images}", *SHORT, *more, "--rows", *rows])
        text, errors = capsys.readouterr()
        print(errors, file=sys.stderr)
        cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines() if line[:1] == "|"]
        return code, {row[0]: dict(zip(compare.HEADER, row, strict=False)) for row in cells[2:]}, text

    return run


@pytest.fixture
def builds(standin, monkeypatch):
    """Our engines and both INT8 graphs come from other processes, which lack the stand-in, so they are put in place."""

    def engine(_, source, frame_size=""):
        return standin.write_engine(source.with_suffix(".engine"), onnx.load(source))

    monkeypatch.setattr(Files, "our_engine", engine)
    monkeypatch.setattr(Files, "ours_int8", lambda files, _, batch: files.ours(batch))
    return install_builder(standin, "8.5.3.1")


def test_gpu_rows_on_a_host_whose_ultralytics_has_no_tensorrt(run, builds, inputs, monkeypatch, standin):
    _, table, text = run("attention", "folder", "frames", "engine", "overhead", "latency")
    titles = [row.title for row in ROWS.values()]
    order = [next(at for at, title in enumerate(titles) if name.startswith(title)) for name in table]
    assert order == [0, 0, 2, 3, 4, 6, 9, 9, 9]
    assert all(row["Status"] in ("met", "missed") for row in table.values())
    assert [row["Against"].endswith("a sum") for row in table.values()] == [1, 1, 0, 0, 1, 1, 0, 0, 0]
    assert [row["Agreement"] for row in table.values()] == ["100%"] * 6 + [""] * 3
    assert compare.SUM_NOTE in text and f"{cuda.find_gpu()} with TensorRT 8.5.3.1" in text
    assert len(builds) == 4, "two exports at two batch sizes, each built once"
    assert all("FP16" in build.config.flags and not any(x.precision for x in build.layers) for build in builds)
    assert list(inputs.weights.parent.iterdir()) == [inputs.weights]


def test_ultralytics_runs_its_own_engine_where_it_has_our_tensorrt(run, builds, imitation, tmp_path):
    (imitation / "tensorrt.py").write_text("__version__ = '8.5.3.1'")
    _, table, text = run("latency")
    assert [row["Agreement"] for row in table.values()] == ["100%"] * 2
    assert "a sum" not in text and not builds
    assert len(list(tmp_path.glob("work/*/*8.5.3.1*/ultralytics-own-*.engine"))) == 2


def test_int8_is_held_to_modelopt_and_reported_against_fp16(run, builds, monkeypatch):
    monkeypatch.setattr(Files, "theirs_int8", lambda files, _, batch: files.ours(batch))
    monkeypatch.setattr(Files, "untouched_engine", lambda files, source, precision: files.our_engine(source))
    _, table, _ = run("int8", "int8-32")
    assert [bool(row["Status"]) for row in table.values()] == [True, False, True, False]
    assert "our FP16 engine" in table["GPU: INT8 engine, batch 32, against FP16"]["Against"]


@pytest.mark.slow
def test_without_a_gpu_its_rows_hold_no_figure(run, monkeypatch, tmp_path):
    monkeypatch.setattr(cuda, "find_gpu", lambda: None)
    monkeypatch.setattr(entries, "PHOTO", write_image(tmp_path / "photo.png", numbered(0)))
    monkeypatch.setattr(Files, "ours_int8", lambda files, _, batch: files.ours(batch))
    _, table, text = run(
        *(name for name in ROWS if name != "video-ap"), more=["--heads=raw", "-o", str(tmp_path / "table.md")]
    )
    for title, row in table.items():
        assert (row["Status"] == "unmeasured: no GPU") == (not row["edgeattn"]) == title.startswith("GPU")
    assert [row["Agreement"] for title, row in table.items() if title.startswith("CPU")] == ["100%"] * 5
    assert (tmp_path / "table.md").read_text() == text and "no GPU. edgeattn" in text


def test_a_peer_that_disagrees_gets_no_time(run, monkeypatch):
    monkeypatch.setenv("IMITATED_SHIFT", "20")
    code, table, _ = run("video")
    assert code == 1 and [(row["Status"], row["Result"]) for row in table.values()] == [("failed", "")]


def test_prepare_writes_onnx_and_builds_nothing(run, tmp_path):
    assert run("engine", more=["--prepare"])[0] == 0
    assert sorted(path.name for path in tmp_path.glob("work/*/*")) == [
        "ultralytics-NMS-free-b1.onnx",
        "ultralytics-raw-b1.onnx",
    ]


def result(name, *ms):
    return Result(name, [Lap([each / 1000 for each in ms], [[]] * len(ms))], 1.0)


@pytest.mark.parametrize(
    ("row", "ours", "met"),
    [("latency", 0.74, True), ("latency", 0.76, False), ("frames", 0.49, True), ("frames", 0.51, False)],
)
def test_targets_are_held_against_the_best_peer(row, ours, met):
    lines = list(ROWS[row].judge([result("ours", ours), result("slow", 9), result("best", 3)]))
    assert {line.met for line in lines} == {met} and all("(best)" in line.other for line in lines)


def test_every_row_can_be_chosen():
    assert (*ROWS, "graph") == compare.NAMES
