"""Comparing two runs of one graph in one arithmetic, whose best rows should be the same."""

import numpy as np

from edgeattn.backends.lanes import Backend
from edgeattn.core.description.metadata import ModelInfo
from edgeattn.tasks.choice import task_for
from edgeattn.tasks.selection import select

_ROWS = 100


def difference(reference: Backend, backend: Backend, canvases: np.ndarray) -> str:
    """How the back end's answers differ from ONNX Runtime's, or "" if they do not."""
    info, ours, theirs = reference.info, reference.run(canvases), backend.run(canvases)
    if not all(np.allclose(ours[name], theirs[name], rtol=0.01, atol=0.01) for name in info.outputs[1:]):
        return "its prototypes differ from ONNX Runtime's"
    for expected, found in zip(ours[info.output], theirs[info.output], strict=True):
        if unlike := _unlike(info, expected, found, -1, 0.01):
            return f"its {unlike} differ from ONNX Runtime's"
    return ""


def shortening_fault(backend: Backend, canvases: np.ndarray, lists: np.ndarray) -> str:
    """What changes in the pictures' whole `lists` when they may end early, each at another length, or ""."""
    info = backend.info
    with backend.lane() as lane:
        for number, (canvas, whole) in enumerate(zip(canvases, lists, strict=True)):
            lane.put(0, canvas)
            lane.floor = float(whole[min(3 ** (number + 1), len(whole) - 1), 4])
            if unlike := _unlike(info, whole, lane.run()[info.output][0], lane.floor, 0.05):
                return f"its {unlike} change with the threshold"
    return ""


def _unlike(info: ModelInfo, ours: np.ndarray, theirs: np.ndarray, floor: float, tolerance: float) -> str:
    layout, task = info.output_layout, task_for(info)
    expected, found = (
        select(task.with_corners(x, layout), layout, floor, False, info.head.width)[:_ROWS] for x in (ours, theirs)
    )
    if expected.shape != found.shape or not np.allclose(expected[:, 4], found[:, 4], rtol=0.01, atol=1e-4):
        return "scores"
    # Which rows end a full list is up to ties.
    clear = expected[expected[:, 4] > (expected[-1, 4] + 0.01 if floor < 0 < len(expected) else floor)]
    errors = task.compare(clear, found) + task.extra_error(clear[:, None, :4], clear[:, None, 6:], found[:, 6:])
    if len(clear) and not errors.min(axis=1).max() < tolerance:
        return f"boxes{f' or {task.aspect}s' if task.aspect else ''}"
    return ""
