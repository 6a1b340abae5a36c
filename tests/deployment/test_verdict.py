from dataclasses import replace

import numpy as np
import pytest

from edgeattn.calibration.agreement import Agreement
from edgeattn.core.description.metadata import ModelInfo
from edgeattn.deployment.measure import Variant
from edgeattn.deployment.verdict import decide
from edgeattn.evaluation.intervals import Change
from edgeattn.evaluation.scores import ClassScore, Scores

INFO = ModelInfo(("cell",), (64, 64))


def verdict(int8=(-0.1, 0.2), fp16=(0, 0.1), images=300, times=(2, 1), kept=1, faint=False, rare=0, **options):
    """Each precision's change of AP, and how far its interval reaches, are in points."""
    scores = Scores(0.5, 0.7, 0.5, None, None, None, images, (ClassScore("cell", 9, 0.5, 0.7),)) if images else None
    variants = [Variant("fp32", "model.fp32.onnx", None, False, 1, "", np.ones(1), None, scores)]
    for name, (ap, reach), time in zip(("fp16", "int8"), (fp16, int8), times or (1, 9), strict=True):
        change = Change(ap / 100, (ap - reach) / 100, (ap + reach) / 100, images) if images else None
        classes = [Change(rare / 100, (rare - 1) / 100, (rare + 1) / 100, images)] if images else []
        figures = np.array([time]), Agreement(8, 100, faint, kept, 0.99, 0.01), scores, change, classes
        variants.append(Variant(name, f"model.{name}.onnx", "model.engine", bool(times), 1, "", *figures))
    return decide(options.get("info", INFO), variants, options.get("train_ap"), options.get("max_drop"))


@pytest.mark.parametrize(
    "case, precision, proven, provisional, words",
    [
        ({}, "int8", True, False, "2.00 times as fast"),
        ({"times": (1, 1.2)}, "fp16", True, False, "INT8 loses on this GPU"),
        ({"times": (1, 1.2), "fp16": (-2, 1)}, "int8", True, False, "0.83 times as fast"),
        ({"times": None}, "int8", True, True, "has not run on a GPU"),
        ({"images": 0}, "int8", False, True, "no labels"),
        (
            {"images": 16, "int8": (0.25, 0.6)},
            "int8",
            False,
            True,
            "+0.25 (-0.35 to +0.85) on 16 labelled images, which is within",
        ),
        ({"int8": (-0.5, 0.9)}, "int8", False, True, "could be 1.40 points"),
        ({"int8": (-1.5, 0.3)}, "fp16", True, False, "more than the noise"),
        ({"int8": (-1.5, 0.3), "max_drop": 2}, "int8", True, False, "flatters"),
        ({"int8": (-3, 1), "fp16": (-2, 1)}, "fp32", True, True, "--precision fp32"),
        ({"images": 0, "kept": 0.5}, "fp32", False, True, "FP16 keeps 50%"),
        ({"faint": True}, "int8", False, True, "detects nothing"),
        ({"rare": -9}, "int8", False, True, "cell -9.00"),
        ({"train_ap": 0.6}, "int8", False, True, "training recorded 60.0"),
        ({"info": replace(INFO, provenance={"untrained": "all"})}, None, False, False, "untrained"),
    ],
)
def test_the_lowest_precision_that_nothing_speaks_against_is_chosen(case, precision, proven, provisional, words):
    got = verdict(**case)
    assert (got.precision, got.accuracy_proven, "provisionally" in got.headline) == (precision, proven, provisional)
    assert got.file == (precision and f"model.{precision}.onnx") and words in " ".join([*got.reasons, *got.doubts])
