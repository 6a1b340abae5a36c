"""ONNX Runtime's CPU provider hides FP16 overflow, so these tests run on `onnx.reference`."""

import numpy as np
import pytest

from edgeattn.evaluation.datasets import load_dataset
from edgeattn.evaluation.evaluate import evaluate
from edgeattn.graph.editing import FLOAT, HALF, copy, set_outputs, tidy
from edgeattn.graph.fp16 import emulate_fp16, to_fp16, to_fp32
from edgeattn.graph.overflow import find_fp32_nodes
from edgeattn.graph.reading import read_network
from tests.support.graphs import conv, new_model
from tests.support.networks import in_half, run, stored_network


def gram(edit, x):
    flat = edit("Reshape", x, [1, 8, -1])
    weights = edit("Softmax", edit("MatMul", flat, edit("Transpose", flat, perm=[0, 2, 1])), axis=2)
    return edit("MatMul", weights, flat)


def variance(edit, x):
    squares = edit("ReduceMean", edit("Pow", x, np.array(2, np.float32)), axes=[1])
    return edit("Div", x, edit("Sqrt", edit("Add", squares, np.array(1e-12, np.float32))))


def amplifier(edit, x):
    return conv(edit, conv(edit, x, 8, 8, gain=5000), 8, 8, gain=1 / 5000)


@pytest.mark.parametrize(
    ("block", "measured_rms", "real_rms"), [(gram, 0.01, 15), (variance, 0.01, 400), (amplifier, 2, 10)]
)
def test_survives_inputs_far_larger_than_those_measured(block, measured_rms, real_rms):
    model, edit, x = new_model((1, 8, 20, 20))
    harmless = edit("Relu", x, name="harmless")
    set_outputs(model, [edit("Identity", edit("Identity", block(edit, edit("Sub", x, edit("Neg", harmless)))))])
    model, noise = tidy(model), np.random.default_rng(0).normal(size=(1, 8, 20, 20)).astype(np.float32)
    pinned = find_fp32_nodes(model, [measured_rms * noise])
    expected, naive = run(model, real_rms * noise)[0], to_fp16(model, ())

    def agrees(found):
        return np.allclose(found, expected, rtol=0.02, atol=0.02 * np.abs(expected).max())

    assert "harmless" not in pinned
    assert not agrees(in_half(naive, real_rms * noise))
    assert not agrees(run(emulate_fp16(naive), real_rms * noise)[0])
    assert agrees(in_half(to_fp16(model, pinned), real_rms * noise))


def test_box_decoding_is_fp32_and_the_rest_fp16():
    model = stored_network().with_info(precision="fp16").as_stored()
    assert {node.outputs[0].dtype for node in model.graph if node.op_type == "Conv"} == {HALF}
    assert {node.outputs[0].dtype for node in model.graph if node.name.startswith("/decode")} == {FLOAT}
    assert HALF not in {node.outputs[0].dtype for node in to_fp32(copy(model)).graph}


def test_an_fp16_file_opens_as_the_same_network(tmp_path):
    network = stored_network()
    network.with_info(precision="fp16").save(tmp_path / "m.onnx")
    again = read_network(tmp_path / "m.onnx")
    assert (again.info.precision, again.pinned) == ("fp16", network.pinned)
    assert {node.name for node in again.trunk.graph} == {node.name for node in network.trunk.graph}


@pytest.mark.slow
def test_fp16_costs_yolov10n_at_most_a_tenth_of_a_point(real_onnx, data, tmp_path):
    dataset = load_dataset(data / "coco-val" / "annotations.json")
    read_network(real_onnx("yolov10n")).with_info(precision="fp16").as_computed().save(tmp_path / "rounded.onnx")
    full, half = (100 * evaluate(path, dataset).ap for path in (real_onnx("yolov10n"), tmp_path / "rounded.onnx"))
    assert full == pytest.approx(38.09, abs=0.05)
    assert full - half <= 0.1
