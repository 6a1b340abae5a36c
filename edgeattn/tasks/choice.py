"""Choosing the task that a model's description names."""

from edgeattn.core.description.metadata import ModelInfo
from edgeattn.core.errors import EdgeAttnError
from edgeattn.tasks.detect import Detect
from edgeattn.tasks.obb import Obb
from edgeattn.tasks.pose import Pose
from edgeattn.tasks.segment import Segment

TASKS = {"detect": Detect, "segment": Segment, "pose": Pose, "obb": Obb}


def task_for(info: ModelInfo) -> Detect:
    """Every task finds boxes, so each is a kind of `Detect`."""
    if info.head.task not in TASKS:
        raise EdgeAttnError(f"This is a {info.head.task} model, which this edgeattn cannot run. Upgrade edgeattn.")
    return TASKS[info.head.task](info)
