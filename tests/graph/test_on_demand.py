"""The tail that computes only what scores above a floor, against the plain one."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edgeattn.backends.ort.session import open_session
from edgeattn.calibration.qdq import _pair
from edgeattn.graph.editing import copy, operand, set_outputs, tidy, to_bytes
from edgeattn.graph.reading import read_network
from edgeattn.graph.tail import add_tail, add_tail_on_demand
from tests.support.exports import ultralytics_export
from tests.support.graphs import conv, described, new_model
from tests.support.networks import op_types, run


def quantized(edit, x):
    result = conv(edit, _pair(edit, x, np.array(0.05, np.float32)), 8, 8, 3)
    weight = _pair(edit, operand(result.producer(), 1), np.linspace(0.001, 0.05, 8, dtype=np.float32), axis=0)
    result.producer().replace_input_with(1, weight)
    return result


LAYERS = {
    "3x3": lambda edit, x: edit.silu(conv(edit, x, 8, 8, 3)),
    "5x5": lambda edit, x: edit("Relu", conv(edit, x, 8, 8, 5)),
    "residual": lambda edit, x: edit("Add", x, conv(edit, x, 8, 8, 3)),
    "by channel": lambda edit, x: edit("Mul", x, np.linspace(0.5, 2, 8, dtype=np.float32).reshape(1, 8, 1, 1)),
    "INT8": quantized,
    "depthwise": lambda edit, x: conv(edit, x, 8, 8, 3, group=8),
    "gate": lambda edit, x: edit("Mul", x, edit("Sigmoid", edit("GlobalAveragePool", x))),
}


def network_with(layers, batch=1, size_hw=(64, 96), classes=3, nms=False):
    model, edit, x = new_model((batch, 3, *size_hw))
    outputs = []
    for stride in (8, 16, 32):
        hidden = features = edit.silu(conv(edit, x, 3, 8, stride=stride, gain=3))
        for layer in layers:
            hidden = LAYERS[layer](edit, hidden)
        outputs += [conv(edit, hidden, 8, 64), conv(edit, features, 8, classes)]
    set_outputs(model, outputs)
    return described(tidy(model), size_hw, nms=nms).with_info(output_layout="candidates" if nms else "rows")


def assert_the_same_above_any_floor(network, pixels=0.01):
    info, tail = network.info, add_tail_on_demand(copy(network.trunk), network.info)
    images = np.random.default_rng(0).random((info.batch, 3, *info.size_hw), np.float32)
    whole = run(add_tail(copy(network.trunk), info, plain=True), images)[0]
    session = open_session(to_bytes(tail), threads=1)
    for floor in 0, *np.quantile(whole[..., 4], [0.5, 0.98]), 1:
        found = session.run(None, {"images": images, "floor": np.array([floor], np.float32)})[0]
        count = (whole[..., 4] >= floor).sum(axis=1).max()
        assert count <= found.shape[1] <= count + 8
        for ours, expected in zip(found, whole, strict=True):
            np.testing.assert_allclose(ours[ours[:, 4] > floor], expected[expected[:, 4] > floor], atol=pixels)
    return tail


@settings(max_examples=15)
@given(
    layers=st.lists(st.sampled_from(sorted(set(LAYERS) - {"INT8"})), max_size=3),
    batch=st.integers(1, 3),
    cells=st.tuples(st.integers(1, 4), st.integers(1, 4)),
    classes=st.sampled_from([1, 2, 9]),
    nms=st.booleans(),
)
def test_rows_above_the_floor_are_the_plain_tails(layers, batch, cells, classes, nms):
    assert_the_same_above_any_floor(network_with(layers, batch, (32 * cells[0], 32 * cells[1]), classes, nms))


@pytest.mark.parametrize(
    ("layers", "left"), [(["3x3", "residual"], 0), (["INT8", "by channel", "5x5"], 0), (["3x3", "depthwise", "3x3"], 2)]
)
def test_only_layers_that_cannot_be_taken_cell_by_cell_stay_convolutions(layers, left):
    assert op_types(assert_the_same_above_any_floor(network_with(layers))).count("Conv") == 3 * (2 + left)


@pytest.mark.parametrize("name", ["segment", "pose26", "obb"])
def test_a_tasks_own_branch_is_computed_on_demand_too(name, tmp_path):
    network = read_network(ultralytics_export(name, tmp_path)).with_info(max_det=20)
    network = network.with_info(output_layout="candidates" if network.info.head.nms else "rows")
    tail = assert_the_same_above_any_floor(network)
    assert op_types(network.trunk).count("Conv") - op_types(tail).count("Conv") >= 18
