"""What a run of `detect` does to the results of another."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from edgeattn import Detections, EdgeAttnError
from edgeattn.media.records import Result
from edgeattn.media.sources.resolve import resolve
from edgeattn.media.writers.outputs import Outputs
from tests.support.media import numbered, posix_only, read_lines, start_detect, wait_until, write_image, write_video

ALL = "--save", "out/pictures", "--txt", "out/labels", "--json", "out/a.jsonl", "--coco", "out/c.json"


def contents(folder="out"):
    files = [path for path in Path(folder).rglob("[!.]*") if path.is_file()]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def film(frames=3, age=0.1, **places):
    """Write what a run of one camera would. Without `age`, its address turned out to hold a recording."""
    found = Detections(np.array([[4.0, 4, 20, 20]]), np.array([0.5]), np.array([0]))
    with Outputs(resolve(0), [], **places) as outputs:
        for writer in outputs.open(["a"]):
            for index in range(frames):
                writer.write(Result(found, numbered(0), "camera 0", index, index / 10, 10, age=age))
            writer.close()


@pytest.mark.parametrize(
    "name", ["labels/a.txt", "labels/b-frames/000001.txt", "pictures/a.png", "pictures/b.mp4", "a.jsonl", "c.json"]
)
def test_one_changed_byte_keeps_a_result(detect, name):
    write_image("in/a.png")
    write_video("in/b.mp4", 2)
    assert detect("in", *ALL).code == 0
    edited = bytearray(Path("out", name).read_bytes())
    edited[-4] ^= 1
    Path("out", name).write_bytes(edited)
    before = contents()
    code, text = detect("in", *ALL, "--conf", 1)
    assert code == 1 and f"{name} has changed" in text and contents() == before
    Path("out", name).rename("mine")
    assert detect("in", *ALL).code == 0


def test_a_copy_of_the_results_is_replaced_like_the_original(detect):
    write_video("b.mp4", 3)
    assert detect("b.mp4", *ALL).code == 0
    shutil.copytree(Path("out").rename("moved"), "out", copy_function=shutil.copyfile)
    assert detect(write_video("b.mp4", 1), *ALL).code == 0
    assert sorted(contents()) == ["a.jsonl", "c.json", "labels/b-frames/000000.txt", "pictures/b.mp4"]


def test_a_cameras_results_outlast_every_later_run(detect):
    places = {"save": Path("out"), "txt": Path("out"), "json": Path("out/a.jsonl")}
    Path("out/camera-0-frames").mkdir(parents=True)
    Path("out/camera-0-frames/000000.txt").write_text("from a release that did not date its folders")
    film(**places, coco=Path("out/c.json"))
    first = contents()
    film(2, **places)
    second = contents()
    assert all(second[name].startswith(content) for name, content in first.items())
    assert [line["frame"] for line in read_lines("out/a.jsonl")] == [0, 1, 2, 0, 1]
    assert sorted(len(contents(folder)) for folder in Path("out").glob("camera-0-frames-*")) == [2, 3]
    with pytest.raises(EdgeAttnError, match="would be overwritten"):
        film(coco=Path("out/c.json"))
    with pytest.raises(EdgeAttnError, match="would be overwritten"):
        film(age=None, json=Path("out/a.jsonl"))
    assert "would be overwritten" in detect(write_image("a.png"), "--json", "out/a.jsonl").text
    assert contents() == second


def test_a_recording_at_an_address_is_replaced_as_a_file_is(tmp_path):
    for frames in 3, 2:
        film(frames, None, json=tmp_path / "a.jsonl", txt=tmp_path)
    assert len(read_lines(tmp_path / "a.jsonl")) == len(contents(tmp_path / "camera-0-frames")) == 2


def test_the_pages_of_one_file_stay_apart(tmp_path):
    source, found = tmp_path / "a.png", Detections(np.array([[4.0, 4, 20, 20]]), np.array([0.5]), np.array([0]))
    with Outputs(resolve(write_image(source)), [], save=tmp_path / "out", txt=tmp_path / "out") as outputs:
        for writer in outputs.open(["a"]):
            for index in range(2):
                writer.write(Result(found, numbered(0), str(source), index))
            writer.close()
    assert sorted(contents(tmp_path / "out")) == ["a#1.png", "a#1.txt", "a.png", "a.txt"]


def test_lines_are_added_to_any_log_and_to_nothing_else(detect):
    source, old = write_image("a.png"), '{"source": "old", "frame": 0, "detections": []}'
    Path("a.jsonl").write_text(old)
    assert detect(source, "--json", "a.jsonl", "--append").code == 0
    assert [line["source"] for line in read_lines("a.jsonl")] == ["old", "a.png"]
    assert detect(source, "--json", "a.jsonl").code == 1
    Path("labels.json").write_text('{"images": []}')
    assert "not a log" in detect(source, "--json", "labels.json", "--append").text
    for options, lines in (["--append"], 1), (["--append"], 2), ([], 1):
        assert detect(source, "--json", "b.jsonl", *options).code == 0 and len(read_lines("b.jsonl")) == lines


@pytest.mark.parametrize("theirs", [[], ["in/out/mine.png"]])
def test_an_existing_folder_inside_the_source_takes_the_results(detect, theirs):
    Path("in/out").mkdir(parents=True)
    sources = [str(write_image(name)) for name in ["in/a.png", *theirs]]
    for _ in range(3):
        assert detect("in", "--save", "in/out", "--json", "a.jsonl").code == 0
        assert [line["source"] for line in read_lines("a.jsonl")] == sources


@posix_only
@pytest.mark.slow
def test_a_second_run_is_refused_until_the_first_is_killed(detect, model):
    source = write_video("a.mp4", 3)
    Path("list.txt").write_text(f"{write_video('long/a.mp4', 500)}\n" * 500)
    process = start_detect(model, "list.txt", *ALL)
    try:
        wait_until(lambda: any(Path("out/pictures").glob(".*.partial.mp4")) and len(contents("out/labels")) > 5)
        for option, place in zip(ALL[::2], ALL[1::2], strict=True):
            assert "Another run" in detect(source, option, place).text
        assert any(Path("out").glob(".*.partial.json"))
    finally:
        process.kill()
        process.communicate()
    assert detect(source, *ALL).code == 0 and len(read_lines("out/a.jsonl")) == 3
    assert {path.suffix or path.name for path in Path("out").rglob(".*")} == {".edgeattn"}
