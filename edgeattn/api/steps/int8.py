"""Calibration, with the checks of its options and its cost in AP."""

from edgeattn.api.calls import Method
from edgeattn.api.results import Calibration
from edgeattn.api.steps.inputs import Scorer
from edgeattn.calibration.calibrate import Budget, calibrate
from edgeattn.calibration.pictures import Pictures
from edgeattn.core.errors import EdgeAttnError
from edgeattn.graph.network import Network


def check_options(pictures: Pictures | None, scorer: Scorer | None, max_drop: float | None) -> Pictures:
    if pictures is None:
        raise EdgeAttnError(
            "INT8 needs calibration. Give --images about a hundred images like those the model will see."
        )
    if max_drop is not None and scorer is None:
        raise EdgeAttnError("--max-drop is in AP points, which need labels. Give them with --data.")
    if max_drop is not None and not max_drop >= 0:
        raise EdgeAttnError(f"--max-drop is {max_drop}. Give the AP points that INT8 may cost, such as 0.5.")
    return pictures


def quantize(
    network: Network,
    pictures: Pictures | None,
    scorer: Scorer | None = None,
    max_drop: float | None = None,
    method: Method = "gradient",
) -> tuple[Network, Calibration]:
    pictures = check_options(pictures, scorer, max_drop)
    budget = Budget(scorer, max_drop / 100) if scorer and max_drop is not None else None
    network = network.with_info(precision="fp32")
    before = scorer(network) if scorer and not network.quantized else None  # Labels that do not fit show now.
    result = calibrate(network, pictures, method, budget)
    after = scorer(result.network) if scorer else None
    figures = result.int8_share, result.traffic, result.images, result.from_cache, result.agreement
    return result.network, Calibration(result.layers, *figures, before, after)
