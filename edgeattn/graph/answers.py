"""A network's answer before top-k."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from edgeattn.backends.ort.session import open_session
from edgeattn.core.description.metadata import ModelInfo
from edgeattn.graph.editing import copy, set_outputs, tidy, to_bytes, with_inputs
from edgeattn.graph.network import Network
from edgeattn.graph.photos import batches
from edgeattn.graph.tasks.choice import decoder_for

LOGIT_LIMIT = 12.0
"""Beyond this, FP32 scores cannot be turned back into logits."""


@dataclass(frozen=True)
class Answer:
    xyxy: np.ndarray
    """[A, 4] in canvas pixels."""
    logits: np.ndarray
    """[A, classes]."""
    extra: np.ndarray = field(default_factory=lambda: np.empty(0))
    """[A, width]: the columns that the task adds, decoded."""
    prototypes: np.ndarray | None = None

    def __post_init__(self) -> None:
        if not self.extra.size:
            object.__setattr__(self, "extra", self.xyxy[:, :0])

    @classmethod
    def from_branches(cls, tensors: Mapping[str, np.ndarray], info: ModelInfo) -> list["Answer"]:
        """The answer for each image of a batch, from the trunk's outputs by name."""
        model = answering(with_inputs({name: x.shape for name, x in tensors.items()}), info)
        return list(map(cls, *open_session(to_bytes(model), threads=1).run(None, dict(tensors))))

    def best(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The anchors and the classes of the highest logits."""
        anchors = np.argsort(-self.logits.max(axis=1), kind="stable")[:count]
        rank, class_id = np.divmod(np.argsort(-self.logits[anchors], axis=None, kind="stable")[:count], self.classes)
        return anchors[rank], class_id

    def rows(self, count: int) -> np.ndarray:
        """`best` as x1, y1, x2, y2, score, class and the extra columns."""
        anchor, class_id = self.best(count)
        scores = sigmoid(self.logits[anchor, class_id])
        return np.column_stack([self.xyxy[anchor], scores, class_id, self.extra[anchor]])

    @property
    def classes(self) -> int:
        return self.logits.shape[1]


def answering(trunk: ir.Model, info: ModelInfo) -> ir.Model:
    """Make `trunk`, which is used up, give the fields of an `Answer` for each image."""
    set_outputs(trunk, decoder_for(trunk, info).answer())
    return tidy(trunk)


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-logits.clip(-80, 80)))


def logit(scores: np.ndarray) -> np.ndarray:
    scores = scores.astype(np.float64).clip(*sigmoid(np.array([-LOGIT_LIMIT, LOGIT_LIMIT])))
    return np.log(scores / (1 - scores))


class Answerer:
    """Runs a network's trunk on the CPU."""

    def __init__(self, network: Network) -> None:
        self.info, self._session = network.info, open_session(to_bytes(answering(copy(network.trunk), network.info)))

    def __call__(self, canvases: Iterable[np.ndarray]) -> Iterator[Answer]:
        for batch, count in batches(canvases, self.info):
            yield from map(Answer, *(values[:count] for values in self._session.run(None, {"images": batch})))
