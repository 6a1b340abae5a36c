import numpy as np
import onnx_ir as ir
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeattn.backends.ort.session import open_session
from edgeattn.calibration.backward import add_backward
from edgeattn.calibration.calibrate import _fewest
from edgeattn.calibration.histograms import BINS, Histogram, bins_of
from edgeattn.calibration.ranges import as_scale, choose_range
from edgeattn.calibration.rounding import Moments, patches
from edgeattn.graph.editing import FLOAT, conv_parameters, copy, dims, set_outputs, tidy, to_bytes
from tests.support.graphs import conv, new_model
from tests.support.networks import run


def histogram(values, importance=None):
    index = bins_of(values)
    return Histogram(np.bincount(index, minlength=BINS), np.bincount(index, importance, BINS))


def squared_error(values, limit):
    return np.mean((np.rint(values / limit * 127).clip(-127, 127) * limit / 127 - values) ** 2)


@given(st.floats(-2, 3), st.integers(0, 9))
def test_range_methods(exponent, seed):
    values = (np.random.default_rng(seed).laplace(size=200_000) * 10**exponent).astype(np.float32)
    ranges = {method: choose_range(histogram(values), method) for method in ("minmax", "percentile", "entropy", "mse")}
    peak = np.abs(values).max()
    assert ranges["minmax"] == pytest.approx(peak, rel=0.01)
    assert ranges["percentile"] == pytest.approx(np.sort(np.abs(values))[-3], rel=0.05)
    assert 0.3 * peak < ranges["entropy"] <= ranges["minmax"]
    best = min(squared_error(values, limit) for limit in peak * np.linspace(0.4, 1, 13))
    assert squared_error(values, ranges["mse"]) <= 1.03 * best


def test_the_default_range_follows_importance():
    values = np.r_[np.random.default_rng(0).normal(size=100_000), np.full(200, 50.0)].astype(np.float32)
    assert choose_range(histogram(values, values < 50), "gradient") < 6
    assert choose_range(histogram(values, np.ones(len(values))), "gradient") > 45


@given(st.floats(0, 1e9))
def test_scales_survive_fp16(step):
    scale = as_scale(step)
    assert scale >= 2.0**-14 and scale == scale.astype(np.float16) and np.isfinite(np.float16(127 * scale))


@given(st.sampled_from([1, 3, 5]), st.sampled_from([1, 2]), st.sampled_from([1, 2, 8]))
def test_rounding_beats_nearest_on_correlated_inputs(kernel, stride, group):
    model, edit, x = new_model((2, 8, 40, 36))
    set_outputs(model, [conv(edit, x, 8, 8, kernel, stride, group)])
    model, random = tidy(model), np.random.default_rng(0)
    image = (1 + random.normal(size=(2, 1, 40, 36)) + 0.2 * random.normal(size=(2, 8, 40, 36))).astype(np.float32)
    node, expected = model.graph[0], run(model, image)[0]
    (weight, bias), at = conv_parameters(node), np.nonzero(np.ones_like(expected[:, 0]))
    covered = patches(node, image, at)

    def error(weight, bias):
        output = (weight.reshape(group, 8 // group, -1) @ covered).reshape(8, -1) + bias[:, None]
        return np.mean((output - expected[at[0], :, at[1], at[2]].T) ** 2)

    moments = Moments(*covered.shape[:2])
    moments.add(covered)
    rounded = moments.quantize(weight, bias)
    step = rounded.scale.reshape(-1, 1, 1, 1)
    assert error(weight, bias) < 1e-10
    np.testing.assert_allclose(rounded.weight / step, np.rint(rounded.weight / step).clip(-127, 127), atol=1e-4)
    assert error(rounded.weight, rounded.bias) < 0.9 * error(np.rint(weight / step) * step, bias)


def attention(edit, x):
    flat = edit("Reshape", x, [1, 4, -1])
    weights = edit("Softmax", edit("MatMul", edit("Transpose", flat, perm=[0, 2, 1]), flat), axis=2)
    return edit("MatMul", flat, weights)


@pytest.mark.parametrize(
    "body",
    [
        lambda e, x: e.silu(conv(e, x, 4, 6, 3)),
        lambda e, x: conv(e, e("Relu", x), 4, 4, 3, stride=2, group=4),
        lambda e, x: conv(e, x, 4, 6, 5, group=2),
        lambda e, x: e("Concat", x, e("MaxPool", x, kernel_shape=[5, 5], pads=[2] * 4), axis=1),
        lambda e, x: e("Sub", *e.node("Split", [x, [2, 2]], {"axis": 1}, outputs=2).outputs),
        lambda e, x: e("Mul", x, e("Slice", x, [1], [2], [1])),
        lambda e, x: e("Resize", x, np.zeros(0, np.float32), np.array([1, 1, 2, 2], np.float32)),
        lambda e, x: e("ConvTranspose", x, np.arange(48, dtype=np.float32).reshape(4, 3, 2, 2) / 48, strides=[2, 2]),
        lambda e, x: e("Add", e("Sin", x), e("Cos", x)),
        attention,
    ],
)
def test_gradients_match_finite_differences(body):
    model, edit, x = new_model((1, 4, 6, 8))
    set_outputs(model, [body(edit, edit("Identity", x, name="first"))])
    forward, random = tidy(model), np.random.default_rng(0)
    model = copy(forward)
    model.graph.inputs.append(seed := ir.val("seed", FLOAT, dims(model.graph.outputs[0])))
    set_outputs(model, [add_backward(model, [seed])["first", "images"]])
    image, nudge, weights = (random.normal(size=shape).astype(np.float32) for shape in (dims(x), dims(x), dims(seed)))
    (gradient,) = open_session(to_bytes(tidy(model))).run(None, {"images": image, "seed": weights})
    after, before = (np.sum(run(forward, image + step * nudge)[0] * weights, dtype=float) for step in (1e-4, -1e-4))
    assert np.sum(gradient * nudge) == pytest.approx((after - before) / 2e-4, rel=0.05, abs=0.05)


@given(st.integers(0, 70), st.integers(0, 80))
def test_the_search_finds_the_fewest(most, needed):
    assert _fewest(most, lambda count: count >= needed) == (needed if needed <= most else None)
