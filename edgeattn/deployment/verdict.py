"""Which file to ship: the lowest precision that no measurement speaks against, and what is still unproven of it."""

from collections.abc import Sequence
from dataclasses import dataclass

from edgeattn.core.description.metadata import ModelInfo, Precision
from edgeattn.core.wording import counted, few
from edgeattn.deployment.measure import Variant

ALLOWED_DROP = 1.0
"""The AP points that a precision may cost, unless `max_drop` says otherwise."""
ENOUGH_IMAGES = 30
"""Fewer may well hold no case of a fault that hits one image in ten, which no interval on them can show."""
_CLASS_DROP = 0.05
_SHARE_OF_TRAINING_AP = 0.9


@dataclass(frozen=True)
class Verdict:
    file: str | None
    """The ONNX file to ship. None if the model is not fit to."""
    precision: Precision | None
    reasons: Sequence[str]
    doubts: Sequence[str]
    """What was not shown, each with the way to show it."""
    accuracy_proven: bool = False
    """Whether enough labelled images show that its AP, and the whole interval, is within `max_drop` of FP32's."""
    ran_on_gpu: bool = False
    max_drop: float = ALLOWED_DROP

    @property
    def headline(self) -> str:
        if not self.precision:
            return "Ship nothing from this folder"
        return f"Ship {self.file} ({self.precision.upper()}){', provisionally' * bool(self.doubts)}"

    @property
    def options(self) -> str:
        """What `detect` needs besides the file, since it runs an FP32 file in FP16."""
        return " --precision fp32" * (self.precision == "fp32")


def decide(info: ModelInfo, variants: Sequence[Variant], train_ap: float | None, max_drop: float | None) -> Verdict:
    """`variants` begin with FP32, and each has a lower precision than the one before."""
    allowed = ALLOWED_DROP if max_drop is None else max_drop
    if info.warnings:
        return Verdict(None, None, info.warnings, [], max_drop=allowed)
    *others, chosen = variants
    refusals = []
    while others and (objection := _inaccuracy(chosen, allowed) or _slowness(chosen, others[-1], allowed)):
        refusals.append(f"Not {chosen.onnx}: {objection}")
        chosen = others.pop()
    of_accuracy = _doubts_of_accuracy(chosen, variants[0], train_ap, allowed)
    doubts = [*of_accuracy, *_doubts_of_speed(chosen)]
    reasons = [*_merits(chosen, others), *refusals]
    if chosen.precision == "fp32":
        reasons.append("Run it with --precision fp32. Otherwise a GPU computes it in FP16.")
    if max_drop is not None and chosen.precision == "int8":
        reasons.append("--max-drop chose INT8's layers by their AP on these same images, which flatters it a little.")
    return Verdict(chosen.onnx, chosen.precision, reasons, doubts, not of_accuracy, chosen.on_engine, allowed)


def _cost(variant: Variant) -> str:
    assert variant.scores and variant.change
    change, images = variant.change, counted(variant.scores.images, "labelled image")
    text = f"{variant.precision.upper()} changes {variant.scores.measure} by {change} on {images}"
    if change.low is None:
        return text
    return f"{text}, which is {'within' if change.is_noise else 'more than'} the noise"


def _inaccuracy(variant: Variant, allowed: float) -> str | None:
    name, agreement = variant.precision.upper(), variant.agreement
    if variant.change and 100 * variant.change.ap < -allowed - 1e-9:
        remedy = " More labelled images may clear it." * variant.change.is_noise
        remedy += " --max-drop keeps more layers floating, or allows more." * (variant.precision == "int8")
        return f"{_cost(variant)}. The loss allowed is {allowed:g}.{remedy}"
    if agreement and not agreement.faint and agreement.fault:
        return f"{name} {agreement.fault}."
    return None


def _slowness(variant: Variant, higher: Variant, allowed: float) -> str | None:
    ratio, names = variant.percentile(50) / higher.percentile(50), (variant.precision.upper(), higher.precision.upper())
    if variant.on_engine and higher.on_engine and ratio >= 1 and not _inaccuracy(higher, allowed):
        return "{} loses on this GPU, where {} is {:.2f} times as fast.".format(*names, ratio)
    return None


def _merits(chosen: Variant, higher: Sequence[Variant]) -> list[str]:
    name, agreement, merits = chosen.precision.upper(), chosen.agreement, []
    if chosen.change:
        merits.append(f"{_cost(chosen)}.")
    elif chosen.scores:
        images = counted(chosen.scores.images, "labelled image")
        merits.append(f"{name} scores {100 * chosen.scores.ap:.2f} {chosen.scores.measure} on {images}.")
    if agreement and not agreement.faint:
        merits.append(
            f"It keeps {agreement.kept:.1%} of FP32's {counted(agreement.detections, 'detection')} in "
            f"{counted(agreement.images, 'image')}, and adds {agreement.added}."
        )
    if chosen.on_engine:
        time = chosen.percentile(50)
        merits.append(f"A frame takes {time:.2f} ms on this GPU. Another kind of GPU needs its own timing.")
        merits += [
            f"{name} is {other.percentile(50) / time:.2f} times as fast as {other.precision.upper()} here."
            for other in higher
            if other.on_engine
        ]
    return merits


def _doubts_of_accuracy(chosen: Variant, exact: Variant, train_ap: float | None, allowed: float) -> list[str]:
    doubts, scores, change = [], chosen.scores, chosen.change
    if chosen.agreement and chosen.agreement.faint:
        doubts.append(
            "The FP32 model detects nothing in the check images, so only its faint scores were compared. "
            "Give --images that show its objects."
        )
    if not scores or exact.ap is None:
        return [*doubts, "There were no labels, so AP is not known. Give them with --data."]
    images = change.images if change else scores.images
    if images < ENOUGH_IMAGES:
        doubts.append(
            f"Labelled objects in only {counted(images, 'image')} are too few to rely on. Give --data at least "
            f"{ENOUGH_IMAGES} images, and a few hundred to tell small differences."
        )
    elif change and change.low is not None and 100 * change.low < -allowed:
        doubts.append(
            f"The loss could be {-100 * change.low:.2f} points, where {allowed:g} is allowed. Give --data more "
            "images: four times as many halve the interval."
        )
    by_class = zip(scores.per_class, chosen.class_changes, strict=False)
    if hurt := [f"{each.name} {own}" for each, own in by_class if own.ap < -_CLASS_DROP and not own.is_noise]:
        doubts.append(f"Some classes lose much more than the mean: {few(hurt)}. If they matter, use more precision.")
    if train_ap and exact.ap < _SHARE_OF_TRAINING_AP * train_ap:
        doubts.append(
            f"FP32 scores {100 * exact.ap:.1f}, and training recorded {100 * train_ap:.1f}. Deploy with the labels "
            "and size that it was validated on; if the gap stays, give the training code as --fork DIR."
        )
    elif not exact.ap:
        doubts.append("FP32 itself finds none of the labelled objects. Give --data the model's own labels.")
    return doubts


def _doubts_of_speed(chosen: Variant) -> list[str]:
    if chosen.on_engine:
        return []
    command = f"`edgeattn bench --engine {chosen.onnx}{' --precision fp32' * (chosen.precision == 'fp32')}`"
    rival = ", and the same for model.fp16.onnx, since INT8 is not always faster" * (chosen.precision == "int8")
    return [f"It has not run on a GPU, so its speed there is unknown. On the device, run {command}{rival}."]
