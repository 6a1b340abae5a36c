"""What follows the head's convolutions: choosing the best detections and decoding their boxes."""

from collections.abc import Callable, Collection, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from edgeattn.core.description.head import BOX, EXTRA
from edgeattn.core.description.metadata import OUTPUT, ModelInfo, candidate_width, rows_for
from edgeattn.graph import sparse_boxes
from edgeattn.graph.decoding import Decoder, centred
from edgeattn.graph.editing import FLOAT, set_outputs, tidy
from edgeattn.graph.on_demand import OnDemand, rounded_up
from edgeattn.graph.tasks.choice import decoder_for

_TOP_K_GROUPS = 8
_ROWS_STEP = 8

TopK = Callable[[ir.Value, int, int], Sequence[ir.Value]]
"""Takes merits [B, length], that length and k. Gives the largest of each row, at most k, and their positions."""


def sparse_branches(trunk: ir.Model, info: ModelInfo, pinned: Collection[str]) -> list[sparse_boxes.Branch] | None:
    """The box layers that the tail computes only at the anchors it chose."""
    listed, head = rows_for(info.output_layout, info.max_det), info.head
    if listed is None or head.own_decoding or head.anchors:
        return None
    return sparse_boxes.find_branches([x for x in trunk.graph.outputs if x.name in head.branches[BOX]], listed, pinned)


def _top_k(decoder: Decoder, plain: bool, values: ir.Value, length: int, k: int) -> Sequence[ir.Value]:
    """TensorRT's time follows the row's length, so long rows are cut."""
    edit, batch, (size, rest) = decoder.select, decoder.batch, divmod(length, _TOP_K_GROUPS)
    if plain or rest or size < 3 * k:
        return edit.node("TopK", [values, [k]], {"axis": 1}, outputs=2).outputs
    groups = edit("Reshape", values, [batch, _TOP_K_GROUPS, size])
    winners, inside = edit.node("TopK", [groups, [k]], {"axis": 2}, outputs=2).outputs
    positions = edit("Reshape", edit("Add", inside, np.arange(0, length, size, dtype=np.int64)[:, None]), [batch, -1])
    top, among = edit.node("TopK", [edit("Reshape", winners, [batch, -1]), [k]], {"axis": 1}, outputs=2).outputs
    return top, edit("GatherElements", positions, among, axis=1)


def _top_above(decoder: Decoder, floor: ir.Value, values: ir.Value, _length: int, k: int) -> Sequence[ir.Value]:
    """Those that score `floor` or more in the image that has most, and a few others."""
    edit = decoder.select
    counted = edit("Cast", edit("Not", edit("Less", decoder.scores(values), floor)), to=ir.DataType.INT64)
    count = edit("ReduceMax", edit("ReduceSum", counted, [1], keepdims=0), axes=[0])
    most = edit("Min", edit("Shape", values, start=1), [k])
    return edit.node(
        "TopK", [values, edit("Min", rounded_up(edit, count, _ROWS_STEP), most)], {"axis": 1}, "", 2
    ).outputs


def _best_pairs(decoder: Decoder, count: int, top_k: TopK) -> tuple[ir.Value, int, ir.Value]:
    """The anchors of the best (anchor, class) pairs, how many at most, and their scores and classes [B, K, 2]."""
    edit, batch, classes = decoder.select, decoder.batch, decoder.classes
    best_anchors, chosen = min(count, decoder.count), min(count, decoder.count * classes)
    # The best K pairs all lie in the K best anchors.
    top, anchor = top_k(decoder.best_merits(), decoder.count, best_anchors)
    if classes == 1:
        return anchor, chosen, _interleaved(decoder, top, edit("Mul", anchor, [0]), 2)
    top, pair = top_k(edit("Reshape", decoder.merits(anchor), [batch, -1]), best_anchors * classes, chosen)
    rank = edit("Div", pair, [classes])
    class_id = edit("Sub", pair, edit("Mul", rank, [classes]))
    return edit("GatherElements", anchor, rank, axis=1), chosen, _interleaved(decoder, top, class_id, 2)


def _best_anchors(decoder: Decoder, count: int, top_k: TopK) -> tuple[ir.Value, int, ir.Value]:
    """The best anchors, how many at most, and the score and class of each one's best few classes."""
    chosen, few = min(count, decoder.count), (candidate_width(decoder.classes) - 4) // 2
    _, anchor = top_k(decoder.best_merits(), decoder.count, chosen)
    edit = decoder.exact
    top, class_id = edit.node("TopK", [decoder.merits(anchor), [few]], {"axis": 2}, outputs=2).outputs
    return anchor, chosen, edit("Reshape", _interleaved(decoder, top, class_id, 3), [decoder.batch, -1, 2 * few])


def _interleaved(decoder: Decoder, merits: ir.Value, class_id: ir.Value, axis: int) -> ir.Value:
    edit = decoder.exact
    columns = decoder.scores(merits), edit("Cast", class_id, to=FLOAT)
    return edit("Concat", *(edit("Unsqueeze", column, [axis]) for column in columns), axis=axis)


def _anchors(decoder: Decoder) -> ir.Value:
    edit = decoder.exact
    columns = *centred(edit, decoder.corners()), decoder.scores(decoder.merits()), *decoder.extra()
    return edit("Transpose", edit("Concat", *columns, axis=2), perm=[0, 2, 1])


def _rows(decoder: Decoder, anchor: ir.Value, classes: ir.Value, box_logits: ir.Value | None = None) -> ir.Value:
    boxes = decoder.listed(decoder.corners(anchor, box_logits))
    return decoder.exact("Concat", boxes, classes, *decoder.extra(anchor), axis=2)


def _ending_in(output: ir.Value, trunk: ir.Model, decoder: Decoder) -> ir.Model:
    output.name = OUTPUT
    set_outputs(trunk, [output, *decoder.shared()])
    return tidy(trunk)


def add_tail(trunk: ir.Model, info: ModelInfo, pinned: Collection[str] = (), plain: bool = False) -> ir.Model:
    """Complete `trunk`, which is used up, with the output that `info` names. A `plain` tail takes no short cuts."""
    decoder, listed = decoder_for(trunk, info), rows_for(info.output_layout, info.max_det)
    if listed is None:
        return _ending_in(_anchors(decoder), trunk, decoder)
    best = _best_anchors if info.head.nms else _best_pairs
    anchor, chosen, classes = best(decoder, listed, partial(_top_k, decoder, plain))
    branches = None if plain else sparse_branches(trunk, info, pinned)
    logits = sparse_boxes.box_logits_at(trunk, branches, anchor, chosen) if branches else None
    if logits and info.head.bins == 1:
        logits = decoder.exact("Reshape", logits, [info.batch, chosen, 4])
    return _ending_in(_rows(decoder, anchor, classes, logits), trunk, decoder)


def add_tail_on_demand(trunk: ir.Model, info: ModelInfo) -> ir.Model:
    """For an output that lists rows: a tail whose list ends soon after the scores fall below a second input."""
    decoder, listed = decoder_for(trunk, info), rows_for(info.output_layout, info.max_det)
    assert listed is not None
    trunk.graph.inputs.append(floor := ir.val("floor", FLOAT, (1,)))
    if not (info.head.own_decoding or info.head.anchors):
        sparse = {*decoder.maps[BOX], *decoder.maps.get(EXTRA, ())}
        decoder.on_demand = OnDemand(trunk, set(trunk.graph.outputs) - sparse).branch
    best = _best_anchors if info.head.nms else _best_pairs
    anchor, _, classes = best(decoder, listed, partial(_top_above, decoder, floor))
    return _ending_in(_rows(decoder, anchor, classes), trunk, decoder)
