"""Checking each step's output against the step before."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from edgeattn.backends.ort.session import open_session
from edgeattn.core.description.metadata import ModelInfo
from edgeattn.core.errors import EdgeAttnError
from edgeattn.graph.answers import Answer, Answerer, logit
from edgeattn.graph.editing import to_bytes
from edgeattn.graph.fp16 import emulate_fp16
from edgeattn.graph.judge import ROWS, Judge, Verdict
from edgeattn.graph.limits import Arithmetic
from edgeattn.graph.network import Network
from edgeattn.graph.photos import batches
from edgeattn.tasks.choice import task_for

_INT8_RERUNS = 4
_RUNNERS_UP = 10
"""How many candidates have their other classes judged too."""


def run_model(model: ir.Model, info: ModelInfo, canvases: np.ndarray) -> dict[str, np.ndarray]:
    session = open_session(to_bytes(model))
    runs = zip(*(session.run(info.outputs, {"images": x}) for x, _ in batches(canvases, info)), strict=True)
    return {name: np.concatenate(parts)[: len(canvases)] for name, parts in zip(info.outputs, runs, strict=True)}


def rows_of(output: np.ndarray, info: ModelInfo) -> np.ndarray:
    """One image's output as rows to judge. Where it has every anchor, a sample of all levels follows the best."""
    if not np.isfinite(output).all():
        return np.full((1, 6), np.nan)
    output = task_for(info).with_corners(output, layout := info.output_layout)
    if layout == "rows":
        return output
    if layout == "candidates":  # Pairs of a score and a class follow the best pair.
        end = output.shape[1] - info.head.width
        best, *others = (output[:, np.r_[:4, at : at + 2, end : output.shape[1]]] for at in range(4, end, 2))
        return np.vstack([best, *(rows[:_RUNNERS_UP] for rows in others)])
    centre, size, scores, extra = np.hsplit(output.T, [2, 4, len(output) - info.head.width])
    answer = Answer(np.hstack([centre - size / 2, centre + size / 2]), logit(scores))
    spread = np.arange(0, len(scores), -(-len(scores) // ROWS))
    anchors, classes = np.hstack([answer.best(ROWS), (spread, scores[spread].argmax(axis=1))])
    return np.column_stack([answer.xyxy[anchors], scores[anchors, classes], classes, extra[anchors]])


def nudged(canvases: np.ndarray, seed: int) -> np.ndarray:
    """A few pixels changed by two grey levels. That rolls INT8's rounding anew, as any change of arithmetic does."""
    return canvases ^ np.uint8(2) * (np.random.default_rng(seed).random(canvases.shape, np.float32) < 0.05)


class Reference:
    """A network's answers on a few images, and the noise of its precision there, to judge any run of it by."""

    def __init__(
        self,
        network: Network,
        canvases: np.ndarray,
        answers: Sequence[Answer] | None = None,
        rounded: Network | None = None,
    ) -> None:
        """To judge a run in BF16, give as `rounded` a network that imitates one."""
        self.canvases, reruns = canvases, []
        precision: Arithmetic = "int8" if network.quantized else "bf16" if rounded else network.info.precision
        if network.quantized:
            answer = Answerer(network)
            answers = answers or list(answer(canvases))
            answer = Answerer(rounded) if rounded else answer
            reruns = [list(answer(nudged(canvases, seed))) for seed in range(_INT8_RERUNS)]
        elif precision != "fp32":
            reruns = [list(Answerer(rounded or network.as_computed())(canvases))]
        self._judge = Judge(answers or list(Answerer(network)(canvases)), precision, reruns, task_for(network.info))

    def judge(self, outputs: Mapping[str, np.ndarray], info: ModelInfo) -> Verdict:
        """`outputs` are what the model that `info` describes gave for `canvases`."""
        tables, once = outputs[info.output], info.output_layout == "candidates"
        prototypes = outputs[info.head.prototypes] if info.head.prototypes else ()
        return self._judge((rows_of(x, info) for x in tables), once, tables.shape[1] if once else ROWS, prototypes)


def check_stored(network: Network, canvases: np.ndarray, answers: Sequence[Answer] | None = None) -> None:
    """Make sure that the complete model, tail and FP16 rounding included, gives the trunk's answers."""
    info, model = network.info, network.as_stored()
    outputs = run_model(emulate_fp16(model) if info.precision == "fp16" else model, info, canvases)
    if not (verdict := Reference(network, canvases, answers).judge(outputs, info)).passed:
        remedy = "Use --precision fp32." if info.precision == "fp16" else "Please report this, with the model's config."
        raise EdgeAttnError(
            f"The {info.precision.upper()} model strays from the original, so it was not written: {verdict}. {remedy}"
        )
