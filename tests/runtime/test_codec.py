from pathlib import Path

import pytest

from edgeattn import Codec, Detector
from edgeattn.backends.ort.session import open_session
from tests.support.tiny import picture

STORED = Path(__file__).parents[1] / "support" / "stored"


@pytest.mark.parametrize("name", ["format1.onnx", "format1.sparse.onnx"])
def test_a_model_of_the_first_format_gives_the_detectors_results_when_run_elsewhere(name):
    session, frame = open_session(STORED / name), picture(90, 130, red=(8, 8, 60, 40))
    codec = Codec(session.get_modelmeta().custom_metadata_map["edgeattn"], conf=0)
    images, placement = codec.prepare(frame)
    outputs = zip([each.name for each in session.get_outputs()], session.run(None, {"images": images}), strict=True)
    found = codec.decode(dict(outputs), placement)
    with Detector(STORED / name, conf=0, device="cpu") as detector:
        assert len(found) and found.to_json() == detector(frame).to_json()
