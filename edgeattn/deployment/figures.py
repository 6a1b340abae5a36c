"""All that a deployment measured, and its form in deploy.json. It names files, and never the folders they lie in."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from datetime import datetime
from typing import Any

from edgeattn import __version__
from edgeattn.calibration.traffic import Traffic
from edgeattn.core.description.metadata import ModelInfo
from edgeattn.deployment.differences import Picture
from edgeattn.deployment.measure import Variant
from edgeattn.deployment.verdict import Verdict

_REFERENCES = {
    "fork": "your own code: the forward pass of the fork",
    "rebuild": "edgeattn's rebuild of the model in PyTorch, not a fork's own code",
    "onnx": "the ONNX file that you gave, not the code that trained it",
}


@dataclass(frozen=True)
class Check:
    """How close the FP32 export is to the model it came from."""

    against: str
    """"fork", "rebuild" or "onnx"."""
    images: int
    box_error: float
    score_error: float

    @property
    def reference(self) -> str:
        return _REFERENCES[self.against]


@dataclass(frozen=True)
class Labels:
    """The data set that AP was measured on."""

    name: str
    split: str
    images: int
    objects: int
    """Those that count in AP."""


@dataclass(frozen=True)
class Figures:
    date: datetime
    verdict: Verdict
    info: ModelInfo
    check: Check
    train_ap: float | None
    data: Labels | None
    variants: Sequence[Variant]
    searched: int
    """How many images `pictures` were chosen from."""
    pictures: Sequence[Picture]
    traffic: Traffic | None = None
    """How much of an INT8 model is INT8."""

    def as_json(self) -> dict[str, Any]:
        info, origin = self.info, self.info.provenance
        return {
            "edgeattn": __version__,
            "date": self.date.isoformat(timespec="seconds"),
            "verdict": {"headline": self.verdict.headline, **asdict(self.verdict)},
            "model": {
                "weights": origin.get("weights") or None,
                "sha256": origin.get("sha256"),
                "task": info.head.task,
                "size_hw": info.size_hw,
                "batch": info.batch,
                "train_ap": self.train_ap,
            },
            "check": asdict(self.check),
            "data": self.data and asdict(self.data),
            "precisions": {variant.precision: _variant(variant) for variant in self.variants},
            "int8": self.traffic and asdict(self.traffic),
            "pictures": {"searched": self.searched, "shown": [_picture(each) for each in self.pictures]},
        }


def _variant(variant: Variant) -> dict[str, Any]:
    scores = variant.scores
    changes = [asdict(each) for each in variant.class_changes]
    return {
        **{key: getattr(variant, key) for key in ("onnx", "engine", "on_engine", "size", "backend", "ap")},
        "milliseconds": {f"p{rank}": variant.percentile(rank) for rank in (50, 90, 99)},
        "agreement": variant.agreement and asdict(variant.agreement),
        "ap50": scores and scores.ap50,
        "box_ap": scores and (scores.box or scores).ap,
        "change": variant.change and asdict(variant.change),
        "per_class": [
            {**asdict(each), "change": changes[at] if changes else None}
            for at, each in enumerate(scores.per_class if scores else ())
        ],
    }


def _picture(picture: Picture) -> dict[str, Any]:
    differences = {
        precision: [{"kind": each.kind, **asdict(each)} for each in some]
        for precision, some in picture.differences.items()
    }
    return {"name": picture.name, "differences": differences}
