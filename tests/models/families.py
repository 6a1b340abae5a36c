"""Very small detectors that hold every block of each family, with weights that follow from their keys alone.

`families.json` has what the families' own code gives for them: Ultralytics 8.4.190, and for the two with anchors the
YOLOv5 repository, loaded with the same weights and run on `picture`. It keeps every `STEP`th anchor's box and scores.
"""

import zlib

import numpy as np
import torch

STEP = 7


def _config(stem, early, late, top, head=("nc",), **facts):
    """Levels at strides 8 and 16."""
    rows = [[-1, 1, *stem], [-1, 1, "Conv", [16, 3, 2]], [-1, 1, "Conv", [32, 3, 2]], [-1, 2, *early]]
    rows += [[-1, 1, "Conv", [64, 3, 2]], [-1, 1, *late], *([-1, 1, *row] for row in top)]
    neck = [[-1, 1, "nn.ConvTranspose2d", [16, 2, 2, 0]], [[-1, 3], 1, "Concat", [1]]]
    neck.append([[len(rows) + 1, len(rows) - 1], 1, "Detect", list(head)])
    return {"nc": 2, "depth_multiple": 1.0, "width_multiple": 1.0, "backbone": rows, "head": neck, **facts}


_STEM, _SPPF = ("Conv", [8, 3, 2]), ("SPPF", [64, 5])
_ANCHORS = {"head": ("nc", "anchors"), "anchors": [[4, 6, 9, 5, 12, 12], [14, 20, 30, 18, 40, 44]]}
_LARGE = {"scale": "l", "scales": {"l": [1.0, 1.0, 512]}}
FAMILIES = {
    "v5": _config(("Conv", [8, 6, 2, 2]), ("C3", [32]), ("C3Ghost", [64]), [_SPPF], **_ANCHORS),
    "v5-early-grey": _config(
        ("Focus", [8, 3]), ("BottleneckCSP", [32]), ("C3", [64, False]), [("SPP", [64, [3, 5]])], ch=1, **_ANCHORS
    ),
    "v8": _config(_STEM, ("C2f", [32, True]), ("C2", [64]), [_SPPF]),
    "11-grey": _config(_STEM, ("C3k2", [32, False, 0.25]), ("C3k2", [64, True]), [("C2PSA", [64])], channels=1),
    "12-large": _config(_STEM, ("C3k2", [32, False]), ("A2C2f", [64, False, -1]), [("A2C2f", [64, True, 4])], **_LARGE),
    "12": _config(_STEM, ("A2C2f", [128, True, 4]), ("A2C2f", [64, True, 1]), []),
    "26": _config(
        _STEM, ("C3k2", [32]), ("SPPF", [64, 5, 3, True]), [("C3k2", [64, True, 0.5, True])], end2end=True, reg_max=1
    ),
}


@torch.no_grad()
def fill(model):
    for key, tensor in model.state_dict().items():
        if tensor.is_floating_point() and ".dfl." not in key and "anchor" not in key:
            noise = torch.from_numpy(np.random.RandomState(zlib.crc32(key.encode())).randn(*tensor.shape))
            if tensor.dim() > 1:
                tensor.copy_(noise * tensor[0].numel() ** -0.5)
            else:
                tensor.copy_(0.3 * noise if key.endswith(("bias", "mean")) else 0.6 + 0.8 * noise.sigmoid())
    return model.eval()


def picture(channels):
    return torch.from_numpy(np.random.RandomState(0).rand(1, channels, 8, 12).repeat(8, 2).repeat(8, 3) * 4).float()


def _with_head(family, head, *arguments, **facts):
    *neck, (source, *_) = FAMILIES[family]["head"]
    return {**FAMILIES[family], "head": [*neck, [source, 1, head, ["nc", *arguments]]], **facts}


TASK_FAMILIES = {
    "v8-seg": _with_head("v8", "Segment", 4, 16),
    "v8-pose": _with_head("v8", "Pose", "kpt_shape", kpt_shape=[2, 3]),
    "v8-obb": _with_head("v8", "OBB", 1),
    "11-pose": _with_head("11-grey", "Pose", [3, 2]),
    "26-seg": _with_head("26", "Segment26", 4, 16),
    "26-pose": _with_head("26", "Pose26", "kpt_shape", kpt_shape=[2, 3]),
    "26-obb": _with_head("26", "OBB26", 1),
}
"""For these, `task_families.json` has every `TASK_STEP`th number of each anchor's row, and then of the prototypes."""
TASK_STEP = 17
