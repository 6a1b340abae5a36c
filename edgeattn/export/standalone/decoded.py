"""A fork's model with its output in one of two forms, whatever its head returns."""

from __future__ import annotations

import math
from contextlib import suppress
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from .layers import Refusal, marked, place_of_error, reason, tensors_in

_TASK_MARKS = {"nm": "segment", "kpt_shape": "pose", "nkpt": "pose", "ne": "obb"}
"""The attribute by which a head says that it has more columns, after the classes."""


def head_of(model: nn.Module) -> Any:
    """The last layer that knows the class count."""
    return next((one for one in reversed(list(model.modules())) if isinstance(getattr(one, "nc", None), int)), model)


def task_of(model: nn.Module) -> tuple[str, list[int]]:
    """The task, and the shape of the columns that it adds at each anchor."""
    if any(type(module).__name__ == "Classify" for module in model.modules()):
        return "classify", []
    for mark, task in _TASK_MARKS.items():
        if size := getattr(head_of(model), mark, None):
            return task, [size, 3] if mark == "nkpt" else torch.tensor(size).flatten().tolist()
    return "detect", []


class Decoded(nn.Module):
    """Gives [batch, 4 + classes, anchors], or with objectness [batch, anchors, 5 + classes]. Boxes are centre and size.

    A task's own columns follow the classes, and a segmentation model's prototypes are a second output.
    The form of the head's own output is learnt from its answers to `images`.
    """

    def __init__(self, model: nn.Module, classes: int, images: Tensor) -> None:
        super().__init__()
        self._modules, self.held, self.classes = model._modules, [model], classes  # The layers keep their paths.
        self.training, self.nms, (self.task, shape) = False, True, task_of(model)
        self.width = math.prod(shape) if shape else 0
        head = head_of(model)
        if getattr(head, "one2one_cv2", None) is not None and not getattr(head, "end2end", True):
            with suppress(AttributeError):
                head.end2end = True
        dense = self._dense(images.clone())[0]
        if not dense.isfinite().all():
            raise Refusal("The model gives NaN or infinity in PyTorch: its training diverged. Use other weights.")
        # Anchors outnumber columns, unless the input is tiny and the classes are many.
        exact = [side - classes - self.width in (4, 5) for side in dense.shape[1:]]
        self.columns_first = exact[0] if exact[0] != exact[1] else dense.shape[1] <= dense.shape[2]
        rows = dense.transpose(1, 2) if self.columns_first else dense
        chances = ((rows >= 0) & (rows <= 1)).flatten(0, 1).all(0).tolist()[: rows.shape[2] - self.width]
        self.objectness = len(chances) == classes + 5 or (len(chances) > classes + 5 and not self.columns_first)
        self.first = self._first_class(chances)
        self.extra = len(chances) - 4 - self.objectness - classes
        self.corners = self.task != "obb" and _are_corners(rows, images.shape[-1])

    def _first_class(self, chances: list[bool]) -> int:
        """Extra columns lie before or after the classes. Unlike scores, they leave the range from 0 to 1."""
        start, name = 4 + self.objectness, type(head_of(self.held[0])).__name__
        places = {start, len(chances) - self.classes} if self.task == "detect" else {start}
        fits = [at for at in places if all(chances[at : at + self.classes]) and all(chances[4:start])]
        if len(chances) < start + self.classes or len(fits) != 1 or all(chances[:4]):
            raise Refusal(
                f"The head ({name}) gives {len(chances)} numbers for each anchor, and they cannot be told apart as a "
                f"box in pixels and scores for {self.classes} classes. edgeattn deploys YOLO detectors whose forward "
                "pass in eval mode returns those."
            )
        return fits[0]

    def _dense(self, images: Tensor) -> list[Tensor]:
        """The head's answer at every anchor, and any prototypes. If it goes on to choose rows, it is from these."""
        head = head_of(self.held[0])
        offered: list[Tensor] = []
        if choose := getattr(head, "postprocess", None):
            vars(head)["postprocess"] = lambda x, *args, **kwargs: offered.append(x) or choose(x, *args, **kwargs)  # type: ignore
        try:
            output = self.held[0](images)
        finally:
            vars(head).pop("postprocess", None)
        maps = [x for x in tensors_in(output) if x.dim() == 4 and x.shape[1] == self.width and self.task == "segment"]
        if self.task == "segment" and not maps:
            raise Refusal(
                f"The head ({type(head).__name__}) has {self.width} mask coefficients, and returns no map of as many "
                "prototypes in eval mode. Make its forward pass return them beside the boxes."
            )
        if offered or (isinstance(output, dict) and "one2one" in output):
            self.nms, output = False, offered or output["one2one"]
        # A head with an auxiliary branch, as YOLOv9's, lists its main answer last.
        first = output[0] if isinstance(output, (list, tuple)) and output else output
        alike = isinstance(first, list) and len({x.shape for x in tensors_in(first)}) == 1
        found = [x for x in tensors_in(first[::-1] if alike else output) if x.dim() == 3]
        if not found:
            shapes = ", ".join(str(list(x.shape)) for x in tensors_in(output)[:6])
            raise Refusal(
                f"The head ({type(head).__name__}) returns no decoded boxes in eval mode, only {shapes}. edgeattn "
                "deploys YOLO detectors whose forward pass returns a box and scores for each anchor."
            )
        return [found[0], *sorted(maps, key=lambda x: -x.shape[2])[:1]]

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        (y, *prototypes), axis = self._dense(images), 1 if self.columns_first else 2
        if self.corners or self.extra:
            box = y.narrow(axis, 0, 4)
            if self.corners:
                low, high = y.narrow(axis, 0, 2), y.narrow(axis, 2, 2)
                box = torch.cat([(low + high) / 2, high - low], axis)
            kept = (4, self.objectness), (self.first, self.classes), (y.shape[axis] - self.width, self.width)
            y = torch.cat([box, *(y.narrow(axis, start, int(count)) for start, count in kept if count)], axis)
        return (y if self.columns_first != self.objectness else y.transpose(1, 2), *prototypes)

    def simplified(self, images: Tensor) -> Decoded:
        """The model after each of the fork's own simplifications that works and changes no answer."""
        expected, best = self(images.clone()), self
        for change in (_fuse, _decode_out_of_place):
            with suppress(Exception):
                copy = deepcopy(best)
                change(copy.held[0])
                if all(torch.allclose(new, old, 2e-4, 2e-4) for new, old in zip(copy(images.clone()), expected)):
                    best = copy
        return best


def _fuse(model: Any) -> None:
    model.fuse()
    model.eval().requires_grad_(False)


def _decode_out_of_place(model: nn.Module) -> None:
    """YOLOv5's head then decodes without writing into slices. Many forks never ran that branch, and broke it."""
    for module in model.modules():
        if vars(module).get("inplace") is True and hasattr(module, "anchor_grid"):
            vars(module)["inplace"] = False


def _are_corners(rows: Tensor, width: int) -> bool:
    """Over all anchors, boxes centre on the image's middle. That tells corners from a centre and a size."""
    ordered = (rows[..., 2:4] >= rows[..., :2]).float().mean() > 0.75
    x, other = rows[..., 0].mean(), rows[..., 2].mean()
    return bool(ordered and abs((x + other) / 2 - width / 2) < abs(x - width / 2))


def run(model: nn.Module, step: Any) -> Any:
    """Call `step`, and if a layer of `model` fails in it, say which."""
    with marked(model):
        try:
            return step()
        except Refusal:
            raise
        except Exception as error:
            raise Refusal(
                f"{place_of_error(error)} does not run on the CPU: {reason(error)}\n"
                "If it calls a CUDA extension, it cannot be exported: write it in plain PyTorch. If it was built for "
                "one input size, give that --imgsz. Otherwise check that --fork is the code that trained it."
            ) from error
