from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeattn.calibration import measurements, plan
from edgeattn.calibration.calibrate import calibrate
from edgeattn.calibration.equalising import choose_gains, equalise
from edgeattn.calibration.histograms import BINS, Channels, Histogram, bins_of
from edgeattn.calibration.pictures import Pictures
from edgeattn.calibration.placement import always_floating, place
from edgeattn.calibration.ranges import expected_harm
from edgeattn.calibration.sampling import samples
from edgeattn.calibration.traffic import Traffic, count_traffic
from edgeattn.graph.editing import (
    Editor,
    conv_parameters,
    copy,
    operand,
    set_outputs,
    tidy,
    values_by_name,
)
from edgeattn.graph.rules import check_rules
from tests.calibration.counting import int8_outputs
from tests.support.graphs import conv, new_model
from tests.support.networks import canvases, run, stored_network

PICTURES = Pictures.of(list(canvases(16)))


def convs_of(model):
    return [node for node in model.graph if node.op_type == "Conv"]


@given(st.sampled_from([1, 3]), st.sampled_from([1, 2, 8]), st.integers(0, 9))
def test_equalising_changes_nothing_but_the_rounding_error(kernel, group, seed):
    model, edit, x = new_model((1, 8, 24, 20))
    set_outputs(model, [conv(edit, tensor := edit.silu(x), 8, 8, kernel, 1, group)])
    model, random = tidy(model), np.random.default_rng(seed)
    image = (random.normal(size=(1, 8, 24, 20)) * np.geomspace(1, 12, 8)[:, None, None]).astype(np.float32)
    values = (image / (1 + np.exp(-image))).reshape(8, -1)
    counts, scale = np.bincount(bins_of(values), minlength=BINS), values.max() / 127
    histogram, channels = Histogram(counts, counts), Channels(values.min(1), values.max(1), np.full(8, 480))
    gains, harm = choose_gains(values_by_name(model)[tensor.name], histogram, channels, scale)
    np.testing.assert_allclose(run(equalise(model, {tensor.name: gains}), image)[0], run(model, image)[0], atol=1e-3)
    steps = (values * gains.gain[:, None] + gains.shift[:, None]) / scale
    error = np.sum(((np.rint(steps).clip(-128, 127) - steps) * scale / gains.gain[:, None]) ** 2)
    assert error == pytest.approx(harm, rel=0.5) and error < expected_harm(histogram, scale) / (6 if kernel == 1 else 2)


def test_traffic_of_a_chain():
    model, edit, x = new_model((2, 8, 10, 10))
    for _ in range(4):
        x = edit.silu(conv(edit, x, 8, 8, 1))
    set_outputs(model, [x])
    convs = convs_of(model := tidy(model))
    placement, tensor, weights = place(model, {node.name for node in convs[1:3]}), 800, 64
    fp16 = 4 * 2 * (2 * tensor + weights)
    moved = (2 + 2) * tensor + (2 + 1) * tensor + (1 + 1) * tensor + (1 + 2) * tensor + (2 + 2) * tensor + 6 * weights
    first, second = (operand(node).name for node in convs[1:3])
    assert count_traffic(convs, placement, (), 2) == (Traffic(0.5, 2, 1, 1, moved, fp16), {first})
    assert count_traffic(convs, placement, {first}, 2)[0].bytes_moved == moved
    assert count_traffic(convs, placement, {second}, 2)[0] == Traffic(0.5, 2, 2, 2, moved + 4 * tensor, fp16)


def with_outlying_channels(maker, reader):
    """Much the same function, with a few channels of one tensor 200 times as large as the rest."""
    trunk = copy((network := stored_network()).trunk)
    edit, (maker,) = Editor(trunk), (node for node in convs_of(trunk) if maker in node.name)
    weight, bias = conv_parameters(maker)
    gain = np.where(np.arange(len(bias)) < 8, 200, 1)
    edit.set_conv_parameters(maker, weight * gain[:, None, None, None], bias * gain)
    for node in (node for node in convs_of(trunk) if reader in node.name):
        weight, bias = conv_parameters(node)
        edit.set_conv_parameters(node, weight / gain[:, None, None], bias)
    return replace(network, trunk=tidy(trunk))


@pytest.mark.slow
def test_a_layer_with_outlying_channels_ranks_first_and_is_spared():
    result = calibrate(with_outlying_channels("/model.8/cv2/conv/", reader := "model.9/cv1"), PICTURES)
    worst, model = result.layers[0], result.network.as_stored()
    assert reader in worst.name and worst.runs_in in ("float: sensitive", "INT8, equalised")
    assert result.traffic.int8_outputs == pytest.approx(int8_outputs(model))
    check_rules(model, (8, 5))


@pytest.fixture(scope="module")
def planned():
    """Gives the default plan for made-up measurements, in which the named layers' inputs have so much more harm."""
    network = stored_network()
    floating = always_floating(network)
    everything = place(network.trunk, {node.name for node in convs_of(network.trunk)} - floating.keys())
    counts = np.bincount(bins_of(np.linspace(0, 127, 1000)), minlength=BINS) / 1000
    tensors = values_by_name(network.trunk)

    def default(each, **more):
        histograms, channels = {}, {}
        for name, readers in everything.inputs.items():
            harm = each + sum(harm for part, harm in more.items() if any(part in reader for reader in readers))
            ones = np.ones(tensors[name].shape[1])
            histograms[name] = Histogram(counts, 12 * harm * counts)
            channels[name] = Channels(0 * ones, 25 * ones, 12 * harm * ones / len(ones))
        chosen = plan.Plan(network, floating, everything, dict.fromkeys(tensors, 1.0), histograms, channels)
        layers = chosen.default()
        return {x.name: x.runs_in for x in layers if x.harm and x.runs_in != "INT8"}, chosen.traffic(layers)

    return default


def test_a_plan_changes_only_what_pays(planned):
    assert not planned(1e-9, **{"model.9/cv1": 0.0005})[0]
    assert planned(4e-5)[1].cost <= 1.02 * planned(1e-9)[1].cost
    assert planned(1e-6, **{"model.9/cv1": 0.003})[0] == {
        "model.9/cv1 +1": "float: sensitive",
        "model.8/cv2": "float: feeds a float layer",
    }


def test_the_share_of_int8_gives_way_only_to_great_harm(planned):
    """This layer reads a Concat, so it cannot be equalised."""
    assert planned(1e-6, **{"model.2/cv2": 0.003})[1].int8_outputs >= 0.8
    assert planned(1e-6, **{"model.2/cv2": 0.03})[1].int8_outputs < 0.8


def test_equalising_strands_no_depthwise_convolution(planned, monkeypatch):
    """It is equalised only once the depthwise layer ahead of it is floating."""
    monkeypatch.setattr(plan, "LEAST_INT8", 1)
    assert not planned(1e-6, **{"cv3.0.1.1": 0.003})[0]
    assert list(planned(1e-6, **{"cv3.0.1.0": 0.003})[0].values()) == ["INT8, equalised"]


def test_samples_stand_for_the_whole_tensor():
    network = stored_network()
    readers = place(network.trunk, {node.name for node in convs_of(network.trunk)[1:3]}).inputs
    images = [canvases(1)[0]] * 16

    def sums(values):
        drawn = [each for each, _ in samples(network, readers, images, values)]
        parts = [[(x.values**2, x.squared_gradients, x.values * 0 + 1) * x.stands_for for x in each] for each in drawn]
        return np.mean([[x.sum(axis=(1, 2)) for x in each] for each in parts], axis=0)

    whole = sums(1 << 20)
    np.testing.assert_allclose(sums(1000), whole, rtol=0.15)
    assert (whole > 0).all()


@pytest.mark.parametrize("count", [1, 60, 73, 112, 500])
def test_every_image_is_used_and_few_twice(count):
    pictures = Pictures.of([canvases(1)[0]] * count)
    measured = measurements.Measurements(stored_network(), pictures, "gradient")
    assert {*measured._for_ranges.items, *measured._for_weights.items} == set(pictures.items)
    assert len(measured._for_ranges) == max(min(count, 72), count - 40)
