import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeattn import Detections, Detector, EdgeAttnError
from edgeattn.runtime.tiles import tiler
from edgeattn.runtime.tiles.layout import MOST_SHRINKING, OVERLAP, views
from edgeattn.runtime.tiles.seams import join
from tests.support.exports import ultralytics_export
from tests.support.media import our_threads, read_lines, write_image
from tests.support.tiny import picture, tiny_model, write_tiny

SMALL = {"red": (301, 201, 305, 205), "green": (20, 50, 23, 53)}
PAIR = np.array([(0, 0, 1000, 600), (0, 0, 600, 600), (400, 0, 1000, 600)])


@pytest.fixture(scope="module", params=[1, 4])
def tiled(tmp_path_factory, request):
    model = write_tiny(tmp_path_factory.mktemp("model") / "tiny.onnx", batch=request.param)
    with Detector(model, device="cpu", tile=True) as opened:
        yield opened


def joined(*rows, layout=PAIR, **options):
    """From rows of view, x1, y1, x2, y2, score, class."""
    table = np.array(rows, float).reshape(-1, 7)
    found = Detections(table[:, 1:5], table[:, 5], table[:, 6].astype(int))
    return [(*box, score) for box, score, _ in join(found, table[:, 0].astype(int), layout, **options).plain()]


@given(st.tuples(st.integers(1, 6000), st.integers(1, 6000)), st.sampled_from([(640, 640), (384, 640), (320, 320)]))
def test_tiles_cover_the_frame_overlap_and_are_hardly_shrunk(frame_hw, size_hw):
    whole, *tiles = views(frame_hw, size_hw).tolist()
    assert whole == [0, 0, *frame_hw[::-1]]
    for axis, (side, size) in enumerate(zip(frame_hw[::-1], size_hw[::-1], strict=True)):
        starts, ends = np.array(sorted({(tile[axis], tile[axis + 2]) for tile in tiles or [whole]})).T
        (length,) = set(ends - starts)
        assert (starts[0], ends[-1]) == (0, side) and length <= size * MOST_SHRINKING + 1
        assert (ends[:-1] - starts[1:] >= OVERLAP * length - 1).all()


@given(st.integers(0, 10_000))
def test_objects_of_any_size_come_back_whole_and_once_from_their_pieces(seed):
    random, layout = np.random.default_rng(seed), views((2160, 3840), (640, 640))
    corners = random.integers(0, (3700, 2000), (8, 2))
    boxes = np.minimum(np.hstack((corners, corners + random.integers(20, 1500, (8, 2)))), (3840, 2160) * 2)
    rows = []
    for view, window in enumerate(layout[1:], 1):
        for kind, piece in enumerate(np.clip(boxes, np.tile(window[:2], 2), np.tile(window[2:], 2))):
            rows += [(view, *piece, 0.9 - kind / 100, kind)] * bool((piece[2:] > piece[:2]).all())
    assert [list(row[:4]) for row in joined(*rows, layout=layout)] == boxes.tolist()


def test_an_uncut_box_is_kept_as_it_is_with_the_best_score():
    assert joined((1, 502, 98, 600, 205, 0.9, 0), (2, 500, 100, 700, 200, 0.6, 0)) == [(500, 100, 700, 200, 0.9)]


def test_the_whole_frame_adds_large_objects_but_not_specks():
    assert joined((0, 0, 0, 30, 30, 0.9, 0), (0, 100, 0, 900, 500, 0.8, 0)) == [(100, 0, 900, 500, 0.8)]


@pytest.mark.parametrize("end, expected", [(905, (102, 98, 905, 300)), (700, (100, 100, 900, 300))])
def test_pieces_replace_the_whole_frames_box_only_if_they_fill_it(end, expected):
    pieces = (1, 102, 98, 600, 300, 0.5, 0), (2, 400, 100, end, 300, 0.5, 0)
    assert joined((0, 100, 100, 900, 300, 0.9, 0), *pieces) == [(*expected, 0.9)]


def test_a_cut_part_of_a_large_object_is_not_another_object():
    assert joined((0, 100, 0, 900, 600, 0.9, 0), (1, 300, 100, 600, 200, 0.5, 0)) == [(100, 0, 900, 600, 0.9)]


def test_neighbours_and_nested_objects_stay_apart():
    boxes = (450, 100, 550, 300, 0.9), (460, 100, 560, 300, 0.8), (480, 150, 520, 200, 0.7)
    assert joined(*[(view, *box, 0) for view in range(3) for box in boxes]) == list(boxes)


def test_a_piece_is_dropped_only_if_another_tile_saw_more_and_found_nothing():
    assert joined((1, 550, 0, 600, 50, 0.9, 0), (1, 300, 100, 600, 200, 0.8, 0)) == [(300, 100, 600, 200, 0.8)]
    assert joined() == []


@pytest.mark.parametrize("across_classes, count", [(False, 2), (True, 1)])
def test_classes_are_joined_only_on_request(across_classes, count):
    assert len(joined(*[(view, 450, 0, 550, 50, 0.9, view) for view in (1, 2)], across_classes=across_classes)) == count


def test_what_is_too_small_for_the_whole_frame_is_found_with_what_spans_many_tiles(detector, tiled):
    frame = picture(400, 600, **SMALL, blue=(100, 250, 420, 390))
    assert "red" not in detector(frame).class_name
    found = tiled(frame)
    boxes = dict(zip(found.class_name, found.xyxy, strict=True))
    assert len(found) == 3 and np.allclose(boxes["blue"], (100, 250, 420, 390), atol=10)
    assert all(np.allclose(boxes[name], box, atol=1.5) for name, box in SMALL.items())
    assert tiled(frame, classes="red").class_name == ["red"] and not our_threads()


def test_frames_of_any_size_run_together_and_small_ones_are_not_tiled(detector, tiled):
    small = picture(64, 70, red=(8, 8, 30, 30))
    found = tiled([small, picture(1, 1), picture(300, 10), picture(300, 400, **SMALL)])
    assert list(map(len, found)) == [1, 0, 0, 2] and found[0].xyxy.tolist() == detector(small).xyxy.tolist()
    assert tiled([]) == []


@pytest.mark.parametrize("max_det, count", [(1, 1), (1000, 2)])
def test_max_det_is_for_the_whole_frame(model, max_det, count):
    with Detector(model, device="cpu", max_det=max_det, tile=True) as detector:
        assert len(detector(picture(300, 400, **SMALL))) == count


def test_one_frame_uses_every_lane_and_a_failed_tile_is_an_error(detector, monkeypatch):
    together, run_batch, detector.concurrency = threading.Barrier(3, timeout=30), detector.run_batch, 3
    monkeypatch.setattr(detector, "run_batch", lambda *args: (together.wait(), run_batch(*args))[1])
    tiles, frame = tiler.Tiler(detector, (64, 64)), picture(64, 100, red=(8, 8, 30, 30))
    assert len(tiles.run_batch([frame])[0][0]) == 1
    detector.close()
    with pytest.raises(EdgeAttnError, match="closed"):
        tiles.run_batch([frame])


def test_the_tiles_of_a_gpu_frame_are_letterboxed_there(standin, tmp_path, caplog):
    frame = picture(100, 150, red=(101, 71, 111, 81), blue=(20, 10, 130, 40))
    with Detector(standin.write_engine(tmp_path / "m.engine", tiny_model(batch=2)), tile=True) as detector:
        found, expected = detector(standin.driver.to_gpu(frame, own_stream=True)), detector(frame)
        assert standin.driver.tensorrt_objects["Context"] > detector.concurrency and not caplog.text
    assert len(found) == 2 and np.allclose(np.sort(found.xyxy, axis=0), np.sort(expected.xyxy, axis=0), atol=1)


def test_the_command_tiles(detect, tmp_path):
    assert detect(write_image(tmp_path / "a.png", picture(400, 600, **SMALL)), "--tile", "--json", "a").code == 0
    assert {each["name"] for each in read_lines("a")[0]["detections"]} == set(SMALL)


@pytest.mark.parametrize("task, field", [("segment", "mask"), ("pose", "keypoints"), ("obb", "corners")])
def test_every_tasks_shapes_come_through_tiles_and_tracks(tmp_path, task, field):
    model = ultralytics_export(task, tmp_path)
    with Detector(model, 0, "onnxruntime", max_det=20, tile=True) as detector:
        height, width = detector.info.size_hw
        frame = np.random.default_rng(0).integers(0, 256, (2 * height, 3 * width, 3), np.uint8)
        found = detector(frame)
        first, second = (each.detections for each in detector.stream([frame, frame], track=True))
        assert len(next(detector.stream(frame, conf=1, track=True)).detections) == 0
    assert found.xyxy[:, 0].max() > width and np.array_equal(getattr(second, field), getattr(found, field))
    assert first.tracker_id.tolist() == second.tracker_id.tolist() == list(range(1, 21))
    assert len(getattr(found, field)) == 20 and (task != "segment" or found.mask.shape[1:] == frame.shape[:2])
