"""What TensorRT-RTX's real parser and builder can prove without a GPU."""

import pytest

from edgeattn.backends.tensorrt.letterbox_graph import LetterboxGraph
from edgeattn.backends.tensorrt.library import logger
from edgeattn.core.description.metadata import ModelInfo
from edgeattn.core.description.model_info import NAME_LIMIT, read_info
from tests.support.tiny import tiny_model

trt = pytest.importorskip("tensorrt_rtx")


def build(onnx_bytes, name="graph"):
    log = logger(trt)
    builder = trt.Builder(log)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, log)
    assert parser.parse(onnx_bytes)
    network.name, config = name, builder.create_builder_config()
    config.num_compute_capabilities = 1
    config.set_compute_capability(trt.ComputeCapability.SM86, 0)
    return bytes(builder.build_serialized_network(network, config))


@pytest.mark.parametrize("strides, dtype", [((5760, 3, 1), "uint8"), ((1920, 1, -1080 * 1920), "float16")])
def test_the_letterbox_graph_builds(strides, dtype):
    assert build(LetterboxGraph((1080, 1920, 3), strides, (640, 640), dtype).to_onnx())


@pytest.mark.parametrize("layout", ["rows", "anchors_nms"])
def test_the_longest_metadata_is_found_in_a_real_plan(tmp_path, layout):
    room = NAME_LIMIT - 1 - len(ModelInfo(("猫",), (64, 64)).to_json())
    info = ModelInfo(("猫",), (64, 64), license="x" * room)
    (tmp_path / "m.engine").write_bytes(build(tiny_model(output_layout=layout).SerializeToString(), info.to_json()))
    assert read_info(tmp_path / "m.engine") == info
