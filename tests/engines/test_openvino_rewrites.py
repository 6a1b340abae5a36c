"""What is done to a graph for OpenVINO's sake, run by ONNX Runtime against the graph before it."""

import numpy as np
import pytest

from edgeattn.calibration.qdq import _pair
from edgeattn.engines.openvino.activations import unsigned
from edgeattn.engines.openvino.rewrites import convolve_before_upsampling
from edgeattn.graph.editing import copy, multiply_adds, set_outputs, tidy
from tests.support.graphs import conv, new_model
from tests.support.networks import op_types, run

SCALE = np.array(0.05, np.float32)
RAMP = np.linspace(-8, 8, 3 * 16 * 16, dtype=np.float32).reshape(1, 3, 16, 16)


def doubled(edit, x, mode="nearest"):
    return edit("Resize", x, None, np.array([1, 1, 2, 2], np.float32), mode=mode)


@pytest.mark.parametrize(
    ("mode", "kernel", "saves"), [("nearest", 1, True), ("linear", 1, False), ("nearest", 3, False)]
)
def test_convolving_before_upsampling_changes_nothing_but_the_work(mode, kernel, saves):
    model, edit, x = new_model(RAMP.shape)
    joined = edit("Concat", doubled(edit, conv(edit, x, 3, 8, stride=2), mode), x, axis=1)
    set_outputs(model, [edit.silu(conv(edit, joined, 11, 4, kernel)) for _ in range(2)])
    convolve_before_upsampling(after := copy(before := tidy(model)))
    assert (sum(map(multiply_adds, tidy(after).graph)) < sum(map(multiply_adds, before.graph))) == saves
    np.testing.assert_allclose(run(tidy(after), RAMP), run(before, RAMP), atol=1e-5)


SOURCES = {
    "anything": (lambda edit, x: edit("Neg", x), 1),
    "SiLU": (lambda edit, x: edit.silu(x), 0.53),
    "a sum": (lambda edit, x: edit("Add", edit.silu(x), edit.silu(x)), 0.55),
    "stretched": (lambda edit, x: edit("Mul", edit.silu(x), np.array([1, 2, 4], np.float32).reshape(3, 1, 1)), 0.59),
    "turned over": (lambda edit, x: edit("Mul", edit.silu(x), np.array(-1, np.float32)), 1),
    "joined to anything": (lambda edit, x: edit("Concat", edit.silu(x), x, axis=1), 1),
}


@pytest.mark.parametrize("source", SOURCES)
def test_steps_get_finer_only_by_what_cannot_occur(source):
    (make, step), (model, edit, x) = SOURCES[source], new_model(RAMP.shape)
    set_outputs(model, [edit("Identity", _pair(edit, make(edit, x), SCALE)), make(edit, x)])
    rounded, exact = run(unsigned(tidy(model)), RAMP)
    worst = np.abs(rounded - exact.clip(-128 * SCALE, 127 * SCALE)).max()
    assert 0.9 * step * SCALE / 2 < worst < 1.001 * step * SCALE / 2
    np.testing.assert_allclose(run(unsigned(tidy(model), finer=False), RAMP)[0], run(tidy(model), RAMP)[0], atol=1e-6)


def test_parts_that_have_a_joins_steps_are_not_rounded_again():
    model, edit, x = new_model(RAMP.shape)
    coarse = _pair(edit, conv(edit, x, 3, 3, stride=2), SCALE)
    set_outputs(model, [edit("Identity", _pair(edit, edit("Concat", doubled(edit, coarse), x, axis=1), SCALE))])
    after = unsigned(before := tidy(model))
    assert op_types(after).count("QuantizeLinear") == 2 and op_types(after)[-2:] == ["Concat", "Identity"]
    np.testing.assert_allclose(run(after, RAMP), run(before, RAMP), atol=1e-5)
