"""From an ONNX file of any tool to a network as an export gives it, compared with that file's own output."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from edgeattn import __version__
from edgeattn.backends.ort.session import open_session
from edgeattn.core.errors import EdgeAttnError
from edgeattn.export.checks import Exported, differences, within_limits
from edgeattn.graph.answers import Answer, Answerer, sigmoid
from edgeattn.graph.foreign.columns import Columns, anchors_last
from edgeattn.graph.network import Network
from edgeattn.graph.overflow import find_fp32_nodes
from edgeattn.graph.parity import check_stored, rows_of
from edgeattn.graph.photos import batches, range_inputs, sample_canvases
from edgeattn.graph.reading import read_network
from edgeattn.tasks.choice import task_for

_ROWS = 30
_HALF_SLACK = 8
"""An FP16 file rounds its own output, by up to half a pixel at 640."""


def _best_rows(path: Path, read: Network, canvases: np.ndarray) -> Iterator[np.ndarray]:
    """For each image, the best detections that the file itself gives."""
    session, info = open_session(path), read.info
    image = session.get_inputs()[0]
    fed = (batch.astype(np.float16) if "float16" in image.type else batch for batch, _ in batches(canvases, info))
    outputs = np.concatenate([next(x for x in session.run(None, {image.name: batch}) if x.ndim == 3) for batch in fed])
    outputs = outputs[: len(canvases)].astype(np.float32)
    if "edgeattn" in session.get_modelmeta().custom_metadata_map:
        yield from (rows_of(output, info)[:_ROWS] for output in outputs)
        return
    cells = sum(info.size_hw[0] * info.size_hw[1] // stride**2 for stride in info.head.strides)
    if outputs.shape[2] == 6 + (extra := info.head.width) and (
        not (cells and info.head.nms) or outputs.shape[1] % cells
    ):
        yield from (task_for(info).with_corners(rows[rows[:, 4] > 0][:_ROWS], "rows") for rows in outputs)
        return
    if info.head.own_decoding or info.head.anchors:
        columns = Columns.of(outputs, len(info.names), False, cells, str(path), extra)
    else:  # Recognising the head showed where its classes are, even beside other columns in 0..1.
        columns = Columns(anchors_last(outputs, cells), False, False, range(4, 4 + len(info.names)))
    for table in outputs.transpose(0, 2, 1) if columns.transposed else outputs:
        centre, half = table[:, :2], table[:, 2:4] / 2
        scores = table[:, columns.classes] * (table[:, 4:5] if columns.objectness else 1)
        xyxy = table[:, :4] if columns.corners else np.hstack([centre - half, centre + half])
        rows = np.column_stack([xyxy, scores.max(axis=1), scores.argmax(axis=1), table[:, table.shape[1] - extra :]])
        yield rows[np.argsort(-rows[:, 4])[:_ROWS]]


def _errors(rows: np.ndarray, answer: Answer) -> Iterator[tuple[float, float]]:
    """Each row's distance from the anchor that is most like it, in pixels and in score."""
    shapes = np.hstack([answer.xyxy, answer.extra])
    for shape, (score, class_id) in zip(np.delete(rows, [4, 5], axis=1), rows[:, 4:6], strict=True):
        pixels, scores = np.abs(shapes - shape).max(axis=1), np.abs(sigmoid(answer.logits[:, int(class_id)]) - score)
        nearest = np.argmin(pixels + 100 * scores)
        yield float(pixels[nearest]), float(scores[nearest])


def adopt_file(
    path: Path,
    names: Sequence[str] | None,
    size_hw: tuple[int, int] | None,
    as_bytes: bool,
    frames: Iterable[np.ndarray] | None,
    provenance: dict[str, str],
) -> tuple[Exported, str]:
    """Also says what of the file it was compared with."""
    read = read_network(path, names, size_hw)
    if read.quantized:
        raise EdgeAttnError(
            f"{path} is already quantized. Give the FP32 file that it was made from, or run `edgeattn build` on it."
        )
    if not as_bytes and read.info.input_layout == "uint8_nhwc_bgr":
        raise EdgeAttnError(f"{path} takes uint8. For --input float, export its checkpoint again.")
    canvases = sample_canvases(frames, read.info.size_hw)
    origin = {**provenance, **read.info.provenance, "edgeattn": __version__}
    network = (read.taking_bytes() if as_bytes else read).with_info(precision="fp32", provenance=origin)
    at_risk = find_fp32_nodes(network.trunk, range_inputs(canvases, network.info))
    network, answers = replace(network, pinned=network.pinned | at_risk), list(Answerer(network)(canvases))
    pairs = zip(_best_rows(path, read, canvases), answers, strict=True)
    errors = [error for rows, answer in pairs for error in _errors(rows, answer)]
    original = "own output" if errors else "graph before its NMS, which lets nothing in these images through"
    errors = errors or differences(Answerer(read)(canvases), answers, read.info.head).tolist()
    box_error, score_error = worst = np.max(errors, axis=0)
    if not within_limits(worst / (_HALF_SLACK if read.info.precision == "fp16" else 1)):
        raise EdgeAttnError(
            f"As edgeattn reads {path}, it differs from the file's own output by up to {box_error:.2f} px and "
            f"{score_error:.4f} in score, so nothing was written. Give its checkpoint as --weights, with --fork DIR."
        )
    check_stored(network, canvases, answers)
    return Exported(network, canvases, float(box_error), float(score_error)), original
