"""Each edit keeps the network's results."""

from dataclasses import replace

import numpy as np
import pytest

from edgeattn.engines import edits
from edgeattn.graph.fp16 import to_fp16
from edgeattn.graph.network import fp32_nodes
from edgeattn.graph.rules import check_rules
from tests.engines.networks import network_in
from tests.support.networks import canvases, op_types, run


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_splits_come_back_exactly(precision):
    network = network_in(precision)
    plain = edits.with_splits(network)
    check_rules(plain.trunk)
    assert any("/part" in node.name for node in network.trunk.graph)
    assert not any("/part" in node.name and node.op_type == "Conv" for node in plain.trunk.graph)
    for ours, theirs in zip(run(plain.trunk, canvases(1)), run(network.trunk, canvases(1)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-3)


def test_attention_is_found_by_its_softmax_where_no_block_is_named():
    network = replace(network_in("fp16").with_info(attention={}), pinned=frozenset())
    pinned = edits.with_fp32_attention(network).pinned
    kinds = [node.op_type for node in network.trunk.graph if node.name in pinned]
    assert {"Softmax", "MatMul"} <= set(kinds) and len(kinds) < len(network.trunk.graph) / 4


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_barriers_change_no_result_and_part_no_quantizer_from_its_reader(precision):
    model = network_in(precision).complete()
    expected = run(model, canvases(1))[0]
    check_rules(edits.with_barriers(to_fp16(model, fp32_nodes(model))), (10, 0))
    barred = edits.with_barriers(model)
    np.testing.assert_allclose(run(barred, canvases(1))[0][0, :10, 4], expected[0, :10, 4], atol=0.02)
    sources = {output.producer().inputs[0].producer().op_type for output in barred.graph.outputs[1:]}
    assert "Softmax" in sources and not sources & {"QuantizeLinear", "DequantizeLinear"}


def test_the_fp16_rival_has_the_same_layers_and_no_quantizers():
    half, exact = edits.unquantized(network_in("int8")), network_in("fp32")
    assert not half.quantized and sorted(op_types(half.trunk)) == sorted(op_types(exact.trunk))
    for ours, theirs in zip(run(half.trunk, canvases(1)), run(exact.trunk, canvases(1)), strict=True):
        assert np.abs(ours - theirs).mean() < 0.1 * np.abs(theirs).mean()
