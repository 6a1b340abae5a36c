import pytest

from edgeattn import Detector, EdgeAttnError
from edgeattn.graph.foreign.adoption import adopt
from edgeattn.graph.parity import check_stored
from tests.support.exports import SIZE, anchor_free
from tests.support.networks import canvases, write_pictures

FRAME = canvases(1, SIZE)[0]


def exported(folder, max_det, nms):
    network = adopt(anchor_free("abcde"), "m", nms=nms).taking_bytes().with_max_det(max_det)
    check_stored(network, FRAME[None])
    network.save(folder / "m.onnx")
    return folder / "m.onnx"


@pytest.mark.parametrize(
    ("max_det", "nms", "layout", "found", "capped"),
    [(500, False, "rows", 500, 1), (4000, False, "anchors", 630, 0), (1000, True, "anchors_nms", 126, 0)],
)
def test_a_model_gives_as_many_as_it_was_exported_for(tmp_path, max_det, nms, layout, found, capped):
    with Detector(exported(tmp_path, max_det, nms), conf=0, device="cpu", iou=1 if nms else None) as detector:
        assert (detector.info.output_layout, len(detector(FRAME)), detector.capped.frames) == (layout, found, capped)


@pytest.mark.parametrize("nms", [False, True])
def test_the_cap_is_never_reached_in_silence(tmp_path, caplog, nms):
    path = exported(tmp_path, 5, nms)
    with pytest.raises(EdgeAttnError, match="export --max-det 6"):
        Detector(path, max_det=6, device="cpu")
    with Detector(path, conf=0, max_det=1, device="cpu") as detector:
        assert (len(detector(FRAME)), detector.capped.frames, caplog.text) == (1, 1, "")
    with Detector(path, conf=0, device="cpu") as detector:
        detector([FRAME, FRAME], classes="a")
        detector(FRAME, conf=1)
    assert (detector.capped.frames, caplog.text.count("--max-det above 5")) == (2, 1)


def test_the_report_counts_frames_that_reached_the_cap(tmp_path, cli):
    pictures = write_pictures(tmp_path / "images", 2, SIZE)
    command = "detect", "--engine", exported(tmp_path, 5, False), "--source", pictures, "--device", "cpu"
    assert "2 frames reached the limit" in cli(*command).text
    assert "reached" not in cli(*command, "--conf", 1).text
