"""From an FP32 network and unlabelled images to a checked INT8 one."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice

import numpy as np

from edgeattn.calibration.agreement import CONFIDENT, Agreement, Reference, objects, ranked
from edgeattn.calibration.equalising import equalise
from edgeattn.calibration.layers import Layer, int8_convs
from edgeattn.calibration.measurements import Measurements
from edgeattn.calibration.pictures import Pictures
from edgeattn.calibration.placement import always_floating, place
from edgeattn.calibration.plan import Plan, by_return
from edgeattn.calibration.qdq import quantize
from edgeattn.calibration.ranges import Method, choose_scales
from edgeattn.calibration.traffic import Traffic
from edgeattn.core.errors import EdgeAttnError
from edgeattn.core.progress import progress
from edgeattn.graph.editing import name_of
from edgeattn.graph.network import Network

FEWEST_IMAGES, MOST_IMAGES, MOST_HELD_OUT = 2, 2048, 32
FEWEST_DETECTIONS, ENOUGH_DETECTIONS = 3, 10
COLLAPSED = 0.6
"""The share of FP32's detections below which keeping more layers floating is not even tried."""


@dataclass(frozen=True)
class Budget:
    score: Callable[[Network], float]
    """AP in 0..1."""
    drop: float


@dataclass(frozen=True)
class Calibrated:
    network: Network
    layers: list[Layer]
    traffic: Traffic
    agreement: Agreement
    images: int
    from_cache: bool

    @property
    def int8_share(self) -> float:
        return sum(layer.work for layer in self.layers if layer.int8)


def hold_out(network: Network, pictures: Pictures) -> tuple[Pictures, Pictures]:
    """The pictures to calibrate on, and those to check on: every eighth, and more if they show too few objects."""
    if len(pictures) < FEWEST_IMAGES:
        raise EdgeAttnError("One image is too few, since some are kept to check on. Give --images about a hundred.")
    held = pictures.some(min(-(-len(pictures) // 8), MOST_HELD_OUT))
    others, size_hw = pictures.without(held), network.info.size_hw
    detections = sum(len(objects(rows)) for rows, _ in ranked(network, held.canvases(size_hw)))
    if detections < ENOUGH_DETECTIONS:
        search = progress(ranked(network, others.canvases(size_hw)), "Looking for objects to check on", len(others))
        counts = ((item, len(objects(rows))) for item, (rows, _) in zip(others.items, search, strict=True))
        # Every second picture that shows something, so that calibration sees objects too.
        for item, count in islice((each for each in counts if each[1]), int(detections > 0), None, 2):
            others, detections = others.without(replace(others, items=(item,))), detections + count
            if detections >= ENOUGH_DETECTIONS:
                break
    if detections < FEWEST_DETECTIONS:
        raise EdgeAttnError(
            f"The FP32 model detects {'too little' if detections else 'nothing'} above {CONFIDENT} in the "
            f"{len(pictures)} calibration images, so INT8 cannot be checked and nothing was written. Give --images at "
            f"least {2 * FEWEST_DETECTIONS} in which `edgeattn detect` finds objects. If there are none, train the "
            "model further, or deploy it with --precision fp16, which needs no calibration."
        )
    if not others:  # Of two pictures, only the second shows anything.
        return held, pictures.without(held)
    return others.some(MOST_IMAGES), pictures.without(others)


def _fewest(most: int, enough: Callable[[int], bool]) -> int | None:
    """The least count up to `most` that is enough: by doubling, since it is usually small, then by halving."""
    low, high = -1, 0
    while not enough(high):
        if high == most:
            return None
        low, high = high, min(2 * high + 2, most)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if enough(middle) else (middle, high)
    return high


def calibrate(
    network: Network, pictures: Pictures, method: Method = "gradient", budget: Budget | None = None
) -> Calibrated:
    if network.quantized:
        raise EdgeAttnError("This model is already quantized. Calibrate the FP32 file that it was made from.")
    network = network.with_info(precision="fp32")
    if all(bgr.min(axis=(0, 1)).tolist() == bgr.max(axis=(0, 1)).tolist() for bgr in pictures):
        raise EdgeAttnError("The calibration images are blank. Give --images pictures like those the model will see.")
    used, held = hold_out(network, pictures)
    floating = always_floating(network)
    convs = [name_of(node) for node in network.trunk.graph if node.op_type == "Conv" and node.name not in floating]
    if not convs:
        raise EdgeAttnError("None of this model's convolutions can run in INT8. Use --precision fp16.")
    everything, measured = place(network.trunk, convs), Measurements(network, used, method)
    histograms, channels = measured.ranges(everything)
    plan = Plan(network, floating, everything, choose_scales(everything, histograms, method), histograms, channels)
    layers = plan.default()
    weights = measured.weights(convs, plan.gains(layers))
    order, reference = by_return(layers), Reference(network, np.stack(list(held.canvases(network.info.size_hw))))

    @cache
    def candidate(given_up: int) -> Calibrated:
        chosen = plan.without(layers, order[:given_up], "to meet the budget")
        trunk = equalise(network.trunk, plan.gains(chosen))
        placement = place(trunk, int8_convs(chosen))
        trunk = quantize(trunk, placement, choose_scales(placement, histograms, method), weights)
        origin = {**network.info.provenance, "calibration": {"method": method, "images": len(used)}}
        result = replace(network, trunk=trunk).with_info(precision="int8", provenance=origin)
        traffic = plan.traffic(chosen)
        return Calibrated(result, chosen, traffic, reference.compare(result), len(used), measured.from_cache)

    def enough(given_up: int) -> bool:
        if candidate(given_up).agreement.fault:
            return False
        return budget is None or budget.score(candidate(given_up).network) >= least_ap

    if (first := candidate(0).agreement).kept < COLLAPSED:
        raise EdgeAttnError(
            f"INT8 collapsed: it keeps {first.kept:.0%} of FP32's {first.detections} detections in images it was not "
            "calibrated on, so nothing was written. Calibrate on about a hundred images like those the model will see, "
            "with the default --method, or use FP16."
        )
    least_ap = budget.score(network) - budget.drop if budget else 0.0
    if (given_up := _fewest(len(order) - 1, enough)) is None:
        fault = candidate(len(order) - 1).agreement.fault
        raise EdgeAttnError(
            f"INT8 {fault} in images it was not calibrated on, and keeping more layers floating does not mend that, so "
            "nothing was written. Calibrate on more images like those the model will see, or use FP16."
            if fault
            else "No choice of INT8 layers is accurate enough, so nothing was written. Allow a larger --max-drop, or "
            "use FP16."
        )
    return candidate(given_up)
