"""One detection for each object, from what overlapping views of a frame each saw of it."""

from collections.abc import Iterator

import numpy as np

from edgeattn.core.detections import Detections
from edgeattn.runtime.overlap import iou

_SAME_IOU, _FILLED = 0.4, 0.8
_EDGE = 0.01
"""A box that ends within this share of a tile from the tile's edge may be cut by it."""
_COARSE = 0.04
"""The tiles are the better judge of anything smaller than this share of the frame's longer side."""
_BLOCK = 1024


def join(found: Detections, view: np.ndarray, views: np.ndarray, across_classes: bool = False) -> Detections:
    """`found` is in the frame's pixels, and `view` says in which of `views` each was seen. The first is the frame.

    An object keeps the best result that no seam cuts. One that is cut in every view gets the union of its pieces.
    """
    boxes, window = np.ascontiguousarray(found.xyxy.T, float), views.T[:, view]
    margin = _EDGE * np.tile(window[2:] - window[:2], (2, 1))
    cut_sides = (np.abs(boxes - window) < margin) & (window != views[0][:, None])
    kind = np.zeros(len(found), int) if across_classes else found.class_id
    groups = _group(len(found), view.tolist(), *_same_objects(boxes, window, view, kind))
    cut, score, is_tile = cut_sides.any(axis=0).tolist(), found.confidence.tolist(), (view > 0).tolist()
    coarse = (view == 0) & ((boxes[2:] - boxes[:2]).max(axis=0) < _COARSE * views[0].max()) & (len(views) > 1)
    poor, objects = (coarse | _is_scrap(boxes, cut_sides, views)).tolist(), []
    for group in groups:
        group.sort(key=score.__getitem__, reverse=True)
        if good := [member for member in group if not poor[member]]:
            uncut, pieces = [member for member in good if not cut[member]], [member for member in good if cut[member]]
            # Pieces give a finer box than the whole frame does, but not a truer skeleton or angle.
            finer = pieces and found.shapes is None and not any(is_tile[member] for member in uncut)
            if not uncut or (finer and _fill(boxes, pieces, uncut[0])):
                objects.append((score[group[0]], pieces, not uncut))
            else:
                objects.append((score[group[0]], uncut[:1], False))
    objects.sort(key=lambda each: each[0], reverse=True)
    joined = found.joined([pieces for _, pieces, _ in objects])
    joined.confidence = np.array([best for best, _, _ in objects], found.confidence.dtype)
    return joined[~_is_part(joined, np.array([is_cut for _, _, is_cut in objects], bool))]


def _fill(boxes: np.ndarray, pieces: list[int], whole: int) -> bool:
    """Whether the pieces make up what the whole frame saw, which they then outline more finely."""
    union = np.concatenate((boxes[:2, pieces].min(axis=1), boxes[2:, pieces].max(axis=1)))
    return bool(iou(union, boxes[:, whole]) > _FILLED)


def _is_part(found: Detections, cut: np.ndarray) -> np.ndarray:
    """Whether each, best first, is cut and lies within a better one of its class, as an arm does in a person."""
    boxes, is_part = np.ascontiguousarray(found.xyxy.T, float), np.zeros(len(found), bool)
    for pair in _side_by_side(boxes, found.class_id):
        better, worse = np.minimum(*pair), np.maximum(*pair)
        better, worse = better[cut[worse]], worse[cut[worse]]
        is_part[worse[iou(_clipped(boxes[:, worse], boxes[:, better]), boxes[:, worse]) > _FILLED]] = True
    return is_part


def _same_objects(
    boxes: np.ndarray, window: np.ndarray, view: np.ndarray, kind: np.ndarray
) -> tuple[list[int], list[int]]:
    """Pairs of boxes that agree within the part of the frame that both of their views cover, likeliest first."""
    pairs = [np.zeros((3, 0))]
    for one, other in _side_by_side(boxes, kind):
        near = (view[one] != view[other]) & (boxes[1, one] < boxes[3, other]) & (boxes[1, other] < boxes[3, one])
        one, other = one[near], other[near]
        agreement = iou(_clipped(boxes[:, one], window[:, other]), _clipped(boxes[:, other], window[:, one]))
        pairs.append(np.stack((agreement, one, other))[:, agreement > _SAME_IOU])
    every = np.hstack(pairs)
    firsts, seconds = every[1:, np.argsort(-every[0], kind="stable")].astype(int).tolist()
    return firsts, seconds


def _side_by_side(boxes: np.ndarray, kind: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The pairs of one kind that share some columns of pixels, in blocks. All pairs would be too many to compare."""
    left, right = boxes[::2] + kind * (boxes[2].max(initial=0) + 1)
    order = np.argsort(left)
    ends = np.searchsorted(left[order], right[order])
    for first in range(0, len(order), _BLOCK):
        places = np.arange(first, min(first + _BLOCK, len(order)))
        counts = np.maximum(ends[places] - places - 1, 0)
        one = np.repeat(places, counts)
        yield order[one], order[one + 1 + np.arange(len(one)) - np.repeat(counts.cumsum() - counts, counts)]


def _clipped(boxes: np.ndarray, window: np.ndarray) -> np.ndarray:
    return np.minimum(np.maximum(boxes, window[[0, 1, 0, 1]]), window[[2, 3, 2, 3]])


def _group(count: int, view: list[int], firsts: list[int], seconds: list[int]) -> list[list[int]]:
    """Link the pairs in turn. What one view saw as two objects stays two."""
    group_of = [{view[member]: member} for member in range(count)]
    for one, other in zip(firsts, seconds, strict=True):
        group, more = group_of[one], group_of[other]
        if group.keys().isdisjoint(more):
            group.update(more)
            for member in more.values():
                group_of[member] = group
    return [list(group.values()) for group in {id(group): group for group in group_of}.values()]


def _is_scrap(boxes: np.ndarray, cut_sides: np.ndarray, views: np.ndarray) -> np.ndarray:
    """Whether each is a cut piece of which another tile had a better view: all of it, and more beyond the cut."""
    scrap, cut = np.zeros(boxes.shape[1], bool), np.flatnonzero(cut_sides.any(axis=0))
    tiles = views[1:].T[:, None]
    beyond = 2 * _EDGE * (tiles[2:, 0, :1] - tiles[:2, 0, :1])
    grown = (boxes[:, cut] + cut_sides[:, cut] * np.vstack((-beyond, beyond)))[:, :, None]
    scrap[cut] = ((tiles[:2] <= grown[:2]) & (grown[2:] <= tiles[2:])).all(axis=0).any(axis=1)
    return scrap
