import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeattn import Detector, EdgeAttnError
from edgeattn.backends.cuda.frames import on_host
from edgeattn.backends.ort.session import open_session
from edgeattn.backends.tensorrt import gpu_letterbox
from edgeattn.backends.tensorrt.letterbox_graph import LetterboxGraph
from edgeattn.core.frames import as_frame
from edgeattn.core.letterbox import letterbox
from tests.support.tiny import picture, tiny_model, write_tiny

FRAME = picture(red=(10, 20, 60, 80), blue=(100, 10, 150, 50))
NOISE = np.random.default_rng(0).integers(0, 256, (45, 70, 4), np.uint8)
VIEWS = {
    "contiguous": (NOISE[..., :3], lambda array: array),
    "bgra": (NOISE, lambda array: array),
    "grey": (NOISE[..., 0], lambda array: array),
    "crop": (NOISE, lambda array: array[3:40, 5:61, :3]),
    "rgb flipped": (NOISE[..., :3], lambda array: array[..., ::-1]),
    "mirrored and halved": (NOISE, lambda array: array[::-2, ::-2, 1:]),
    "planar crop": (NOISE.transpose(2, 0, 1), lambda array: array[:3, 2:, 7:].transpose(1, 2, 0)),
    "transposed": (NOISE[..., :3], lambda array: array.transpose(1, 0, 2)),
    "odd pitch": (NOISE.reshape(45, 280), lambda array: array[:, :270].reshape(45, 90, 3)),
    "broadcast": (NOISE[..., :1], lambda array: np.broadcast_to(array, (45, 70, 3))),
    "one pixel": (NOISE, lambda array: array[7:8, 9:10, :3]),
}


def assert_same(found, expected):
    assert found.class_id.tolist() == expected.class_id.tolist()
    np.testing.assert_allclose(found.xyxy, expected.xyxy, atol=0.01)


@pytest.mark.parametrize("layout", VIEWS)
def test_any_strides_give_opencvs_canvas(standin, tmp_path, layout):
    memory, view = np.ascontiguousarray(VIEWS[layout][0]), VIEWS[layout][1]
    seen = np.atleast_3d(view(memory))
    expected, placement = letterbox(np.broadcast_to(seen[..., :3], (*seen.shape[:2], 3)).copy(), (64, 64))
    frame = as_frame(standin.driver.to_gpu(memory, view))
    with (
        Detector(standin.write_engine(tmp_path / "m.engine", tiny_model())) as detector,
        detector.runner.lane() as lane,
    ):
        assert lane.put(0, frame) == placement
        canvas = standin.driver.device_bytes(lane._input, expected.size).reshape(expected.shape)
        assert np.abs(canvas.astype(int) - expected).max() <= 1
    np.testing.assert_array_equal(letterbox(on_host(frame), (64, 64))[0], expected)


@pytest.mark.parametrize("version", ["8.5.3.1", "11.4.0"])
@pytest.mark.parametrize(
    "options", [{}, {"input_layout": "float_nchw_rgb"}, {"input_layout": "float_nchw_rgb", "half": True}]
)
@pytest.mark.parametrize("own_stream", [False, True])
def test_frames_stay_on_the_gpu_and_each_size_is_built_once(standin, tmp_path, version, options, own_stream):
    trt, driver = standin.use(version), standin.driver
    with Detector(standin.write_engine(tmp_path / "m.engine", tiny_model(**options))) as detector:
        expected = detector(FRAME)
        assert len(detector(driver.to_gpu(picture()))) == 0
        before = driver.calls.copy()
        assert_same(detector(driver.to_gpu(FRAME, own_stream=own_stream)), expected)
        calls = driver.calls - before
        assert (trt.builds, calls["cuMemcpyHtoDAsync"], calls["cuMemcpyDtoHAsync"], calls["cuMemAlloc"]) == (1, 0, 1, 0)


@pytest.mark.parametrize("capturable", [True, False])
def test_one_batch_mixes_host_and_gpu_frames_of_any_size(standin, tmp_path, capturable):
    frames = [FRAME, picture(90, 60, green=(15, 15, 45, 60)), FRAME[::-1].copy(), picture(), FRAME]
    path = standin.write_engine(tmp_path / "m.engine", tiny_model(batch=3), capturable=capturable)
    with Detector(path) as detector:
        expected = detector(frames)
        for parity in 0, 1:
            mixed = [standin.driver.to_gpu(frame) if i % 2 == parity else frame for i, frame in enumerate(frames)]
            for found, wanted in zip(detector(mixed), expected, strict=True):
                assert_same(found, wanted)


def test_memory_is_bounded_however_many_sizes_arrive(standin, tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_letterbox, "KEPT_LAYOUTS", 2)
    with Detector(standin.write_engine(tmp_path / "m.engine", tiny_model())) as detector:
        for width in range(20, 25):
            detector(standin.driver.to_gpu(picture(20, width)))
        assert standin.driver.tensorrt_objects["Context"] == detector.concurrency + 2


def test_onnx_runtime_takes_gpu_frames_through_the_host(standin, tmp_path):
    with Detector(write_tiny(tmp_path / "m.onnx"), device="cpu") as detector:
        assert_same(detector(standin.driver.to_gpu(FRAME, own_stream=True)), detector(FRAME))


def test_frames_that_are_not_bytes_are_refused(standin, tmp_path):
    path = standin.write_engine(tmp_path / "m.engine", tiny_model())
    with Detector(path) as detector, pytest.raises(EdgeAttnError, match="must be uint8"):
        detector(standin.driver.to_gpu(FRAME.astype(np.float32)))


@pytest.mark.parametrize("fault", ["test picture wrongly", "lean runtime", "gave no reason"])
def test_the_host_letterboxes_what_the_gpu_cannot(standin, tmp_path, monkeypatch, caplog, cache, fault):
    if fault == "lean runtime":
        del standin.trt.Builder
    elif fault == "gave no reason":
        monkeypatch.setattr("tests.support.standin.tensorrt.Builder.build_serialized_network", lambda *_: None)
    else:
        right = LetterboxGraph.to_onnx
        monkeypatch.setattr(LetterboxGraph, "to_onnx", lambda graph: right(graph).replace(b"half_pixel", b"asymmetric"))
    with Detector(standin.write_engine(tmp_path / "m.engine", tiny_model())) as detector:
        for _ in range(2):
            assert_same(detector(standin.driver.to_gpu(FRAME)), detector(FRAME))
    assert caplog.text.count(fault) == 1 and not (cache / "letterbox").exists()


def test_plans_outlast_the_process_and_a_damaged_one_is_built_again(standin, tmp_path, cache):
    path = standin.write_engine(tmp_path / "m.engine", tiny_model())
    for builds, damage in (1, False), (1, True), (2, False):
        gpu_letterbox._usable_plan.cache_clear()
        with Detector(path) as detector:
            assert_same(detector(standin.driver.to_gpu(FRAME)), detector(FRAME))
        assert standin.trt.builds == builds
        if damage:
            (plan,) = (cache / "letterbox").iterdir()
            plan.write_bytes(plan.read_bytes()[:-9])


@given(st.integers(1, 400), st.integers(1, 400), st.sampled_from(["uint8", "float16", "float32"]))
def test_the_graph_is_within_one_grey_level_of_opencv(height, width, dtype):
    graph = LetterboxGraph((height, width, 3), (3 * width, 3, 1), (32, 64), dtype)
    assert graph.error(open_session(graph.to_onnx(), threads=1).run(None, {"frame": graph.probe()})[0]) < 1.1
