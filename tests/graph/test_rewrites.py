"""Each rewrite against the graph before it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeattn.core.letterbox import to_input
from edgeattn.graph.answers import Answer
from edgeattn.graph.editing import (
    Editor,
    conv_parameters,
    copy,
    multiply_adds,
    name_of,
    operand,
    set_outputs,
    tidy,
    to_bytes,
)
from edgeattn.graph.judge import Judge
from edgeattn.graph.opset import spell_out, with_opset
from edgeattn.graph.parity import rows_of
from edgeattn.graph.reading import read_network
from edgeattn.graph.rewrites import remove_splits, take_bytes
from edgeattn.graph.rules import check_rules
from tests.support.graphs import conv, described, head_only, new_model
from tests.support.networks import canvases, op_types, run


@pytest.mark.parametrize("cut", ["Split", "Slice"])
def test_splits_become_convolutions(cut):
    model, edit, x = new_model((1, 3, 8, 8))
    whole = edit.silu(conv(edit, x, 3, 12, 3))
    if cut == "Split":
        parts = edit.node("Split", [whole, [4, 8]], {"axis": 1}, outputs=2).outputs
    else:
        parts = [edit("Slice", whole, [start], [end], [1]) for start, end in ((0, 4), (4, 2**62))]
    set_outputs(model, [edit("Concat", *parts[::-1], axis=1)])
    before, image = tidy(model), np.random.default_rng(0).random((1, 3, 8, 8), np.float32)
    after = remove_splits(copy(before))
    assert op_types(after).count("Conv") == 2 and cut not in op_types(after)
    np.testing.assert_allclose(run(after, image)[0], run(before, image)[0], atol=1e-6)


@pytest.mark.parametrize("first", ["Conv", "Relu"])
def test_taking_bytes_changes_nothing(first):
    model, edit, x = new_model((2, 3, 64, 64))
    set_outputs(model, [conv(edit, x if first == "Conv" else edit("Relu", x), 3, 4, 3)])
    before, frames = tidy(model), canvases()
    after = take_bytes(copy(before))
    assert ("Mul" in op_types(after)) == (first != "Conv")
    np.testing.assert_allclose(run(after, frames)[0], run(before, to_input(frames, "float_nchw_rgb"))[0], atol=1e-5)


@pytest.mark.slow
@given(
    batch=st.integers(1, 3),
    cells=st.tuples(st.integers(1, 22), st.integers(1, 22)),
    classes=st.sampled_from([1, 2, 40]),
    bins=st.sampled_from([1, 16]),
)
def test_every_tail_gives_the_trunks_answer(batch, cells, classes, bins):
    size_hw = (32 * cells[0], 32 * cells[1])
    trunk, image = head_only(batch, size_hw, classes, bins)
    network = described(trunk, size_hw)
    tensors = dict(zip(map(name_of, trunk.graph.outputs), run(trunk, image), strict=True))
    for form in (network, network.plain(), network.cut()):
        outputs = run(form.complete(), image)[0]
        for output, answer in zip(outputs, Answer.from_branches(tensors, network.info), strict=True):
            found = rows_of(output, form.info)
            assert max(Judge([answer], "fp32")([found]).strain.values()) < 0.1
            found = found[: len(answer.rows(300))]
            np.testing.assert_allclose(found[:, 4], answer.rows(len(found))[:, 4], atol=1e-5)


def test_sparse_boxes_save_work_and_can_be_undone(tmp_path):
    trunk, image = head_only(2, (640, 640), 40, 16)
    network = described(trunk, (640, 640))
    sparse, dense = network.complete(), network.plain().complete()
    assert sum(map(multiply_adds, sparse.graph)) < 0.7 * sum(map(multiply_adds, dense.graph))
    np.testing.assert_allclose(run(sparse, image)[0], run(dense, image)[0], atol=2e-3)
    network.save(tmp_path / "m.onnx")
    for restored, original in zip(run(read_network(tmp_path / "m.onnx").trunk, image), run(trunk, image), strict=True):
        np.testing.assert_allclose(restored, original, atol=1e-5)


@pytest.mark.parametrize(
    ("opset", "kind", "attributes"),
    [
        (17, "LayerNormalization", {"epsilon": 0.1}),
        (18, "LayerNormalization", {"axis": 2}),
        (18, "Mish", {}),
        (20, "Gelu", {}),
        (20, "Gelu", {"approximate": "tanh"}),
    ],
)
def test_newer_operators_are_spelt_out_for_the_oldest_tensorrt(opset, kind, attributes):
    model, edit, x = new_model((1, 3, 4, 5), opset)
    random = np.random.default_rng(0)
    parameters = random.random((2, 4, 5) if "axis" in attributes else (2, 5), np.float32) if "Norm" in kind else ()
    set_outputs(model, [edit("Neg", edit(kind, x, *parameters, **attributes))])
    before, image = tidy(model), 3 * random.standard_normal((1, 3, 4, 5), np.float32)
    check_rules(after := with_opset(spell_out(copy(before)), 17))
    np.testing.assert_allclose(run(after, image)[0], run(before, image)[0], atol=1e-5)


def test_a_copy_shares_its_weights_and_nothing_that_is_edited():
    trunk, image = head_only(1, (64, 64), 3, 16)
    before, other = to_bytes(trunk), tidy(copy(trunk))
    weight, shared = (operand(model.graph[0], 1) for model in (trunk, other))
    assert shared.const_value is weight.const_value and to_bytes(other) == before
    shared.name = "renamed"
    Editor(other).set_conv_parameters(other.graph[3], *map(np.negative, conv_parameters(other.graph[3])))
    assert not np.allclose(run(tidy(other), image)[0], run(trunk, image)[0]) and to_bytes(trunk) == before
