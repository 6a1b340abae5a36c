import numpy as np
import pytest

from edgeattn import EdgeAttnError
from edgeattn.graph.editing import FLOAT, set_outputs, tidy
from edgeattn.graph.opset import with_opset
from edgeattn.graph.rules import check_rules
from tests.support.graphs import new_model
from tests.support.networks import run

ONE = np.array(1, np.float32)


def quantized(edit, x, scale, zero_point):
    return edit("DequantizeLinear", edit("QuantizeLinear", x, scale, zero_point), scale, zero_point)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda e, x: quantized(e, x, ONE, np.array(128, np.uint8)), "symmetric"),
        (lambda e, x: quantized(e, x, ONE, np.array(3, np.int8)), "zero point 0"),
        (lambda e, x: quantized(e, x, -ONE, np.array(0, np.int8)), "positive"),
        (lambda e, x: quantized(e, x, np.ones(2, np.float32), np.zeros(2, np.int8)), "one scale a tensor"),
        (lambda e, x: e("Add", x, e("DequantizeLinear", np.array([1], np.int32), ONE)), "bias must stay floating"),
        (lambda e, x: e("LayerNormalization", x, np.ones(4000, np.float32)), "LayerNormalization"),
        (lambda e, x: e.node("TopK", [x, [3900]], {}, outputs=2).outputs[0], "at most 3840"),
        (lambda e, x: e("Cast", e("Transpose", e("Cast", x, to=2)), to=FLOAT), "uint8"),
    ],
)
def test_what_tensorrt_8_5_rejects_is_refused_with_the_reason(body, message):
    model, edit, x = new_model((1, 2, 4000))
    set_outputs(model, [body(edit, x)])
    with pytest.raises(EdgeAttnError, match=message):
        check_rules(tidy(model))


def test_a_newer_opset_is_refused_until_it_is_lowered():
    model, edit, x = new_model((1, 4, 2, 2), opset=19)
    first, second = edit.node("Split", [x], {"axis": 1, "num_outputs": 2}, outputs=2).outputs
    set_outputs(model, [edit("Add", first, edit("ReduceMean", second, [2, 3]))])
    model, image = tidy(model), np.arange(16, dtype=np.float32).reshape(1, 4, 2, 2)
    model.ir_version = 9
    expected = run(model, image)[0]
    check_rules(model, (10, 3))
    with pytest.raises(EdgeAttnError, match="at most 17"):
        check_rules(model)
    check_rules(lowered := with_opset(model, 17))
    np.testing.assert_array_equal(run(lowered, image)[0], expected)
