"""Testing a rebuilt model against what its BatchNorm layers recorded in training.

A checkpoint holds no code, but each running mean and variance describes what reached that layer. Unrelated photos
reproduce them well enough that a block whose `forward` was changed stands out at the BatchNorm after it. How far one
layer strays proves little alone, so the test is whether some other arithmetic would fit much better.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from edgeattn.core.errors import EdgeAttnError
from edgeattn.graph.photos import BUNDLED
from edgeattn.models.blocks import Conv
from edgeattn.models.network import YOLO, Flow

_NOISE = 0.1
"""Trained models have a median divergence under 0.02. Above this, the statistics were never measured on images."""
_INNER_BLOCKS = 12
"""Every numbered layer is tried with other residuals, and so are this many of the worst-fitting blocks inside them."""
_STEM = 3
"""The means in the first layers tell more of the training images than of the model."""


@dataclass(frozen=True)
class _Fit:
    """How the input of one BatchNorm compares with its statistics. Means are in stored standard deviations."""

    divergence: float
    """The median over channels of the KL divergence between the two Gaussians."""
    means: Tensor
    stored_means: Tensor

    @property
    def mean_error(self) -> float:
        return float((self.means - self.stored_means).square().mean())

    def explains(self, other: "_Fit") -> bool:
        """Whether this is so much better than `other` that chance and unlike photos are no explanation."""
        if self.divergence > _NOISE:
            return False
        # A faint residual hides in the divergence, but it moves every channel's mean in a direction of its own.
        means_agree = len(self.means) * (other.mean_error - self.mean_error) > 15**2 * self.mean_error
        far_better = other.divergence > max(7 * self.divergence, 0.03)
        return far_better or (means_agree and other.mean_error > 0.002 and self.divergence < 1.2 * other.divergence)

    def is_unrelated(self) -> bool:
        """Whether the stored means have a clear pattern, and the input another. Brief training only makes it faint."""
        clear = len(self.means) >= 32 and self.stored_means.square().mean() > 0.2 and self.divergence > 0.25
        return bool(clear and torch.cosine_similarity(self.means, self.stored_means, 0) < 0.45)


class _Reached(Exception):
    """Ends a pass at the first BatchNorm that an edit changes, with its fit before and after."""


class _Trial:
    """Passes in which each BatchNorm measures its input and then makes it fit, so that an error stays local."""

    def __init__(self, model: YOLO, x: Tensor) -> None:
        self.model, self.flow = model, Flow(x)
        self.fits: dict[str, _Fit] = {}
        """By the path of each BatchNorm, in the order in which they run."""
        self.blocks: dict[str, int] = {}
        """The blocks that could have a residual, each with how many of `fits` lie before its end."""
        self._carried: list[list[Tensor]] = []
        with self._measuring(edited=False) as hooks:
            for path, block in model.model.named_modules(prefix="model"):
                if block._modules and not isinstance(block, Conv):
                    hooks.enter_context(block.register_forward_hook(partial(self._note, path)))
            for layer, source in zip(model.model, model.sources, strict=True):
                self._carried.append(self.flow.carried)
                self.flow.run(layer, source)

    def _note(self, path: str, block: nn.Module, inputs: Any, y: Any) -> None:
        if inputs and isinstance(y, Tensor) and getattr(inputs[0], "shape", None) == y.shape:
            self.blocks[path] = len(self.fits)

    def _measuring(self, edited: bool) -> ExitStack:
        hooks = ExitStack()
        for path, norm in self.model.named_modules():
            if isinstance(norm, nn.BatchNorm2d) and norm.track_running_stats:
                hooks.enter_context(norm.register_forward_pre_hook(partial(self._measure, path, edited, set())))
        return hooks

    def _measure(self, path: str, edited: bool, seen: set[str], norm: Any, inputs: tuple[Tensor]) -> Tensor:
        (x,) = inputs
        if min(x.shape[1], x[:, 0].numel()) < 4 or path in seen:  # A shared layer is measured at its first use.
            return x
        seen.add(path)
        mean, spread = x.mean((0, 2, 3)), (norm.running_var + norm.eps).sqrt()
        centred = x - mean[:, None, None]
        ratio = (centred.square().mean((0, 2, 3)) + norm.eps) / spread**2
        means = mean / spread, norm.running_mean / spread
        fit = _Fit(float(((ratio - ratio.log() - 1 + (means[0] - means[1]) ** 2) / 2).median()), *means)
        before = self.fits.setdefault(path, fit)
        if edited and (
            abs(fit.divergence - before.divergence) > 1e-5 or not fit.means.allclose(before.means, atol=1e-4)
        ):
            raise _Reached(before, fit)
        return centred.mul_(ratio.rsqrt()[:, None, None]).add_(norm.running_mean[:, None, None])

    def suspects(self) -> list[str]:
        """Blocks to try, the worst-fitting first. Another branch's BatchNorm may run between a block and its own."""
        errors = [fit.divergence + fit.mean_error for fit in self.fits.values()]
        ranked = sorted(self.blocks, key=lambda path: -max(errors[self.blocks[path] :][:2], default=0))
        inner = [path for path in ranked if path.count(".") > 1][:_INNER_BLOCKS]
        return [path for path in ranked if path.count(".") == 1 or path in inner]

    def fits_better(self, path: str, sign: int) -> bool:
        """Whether the statistics favour adding a block's input to its output, or with -1 taking it away."""
        fits = self._edited(path, lambda x, y: y + sign * x)
        if not fits or not fits[1].explains(fits[0]):
            return False
        # A block that was put in after training fits best when it is left out altogether. Its arithmetic may be right.
        ending_here = [other for other, end in self.blocks.items() if end == self.blocks[path]]
        skipped = (self._edited(other, lambda x, y: x) for other in ending_here)
        return not any(other and other[1].divergence < fits[1].divergence / 2 for other in skipped)

    def _edited(self, path: str, edit: Callable[[Tensor, Tensor], Tensor]) -> tuple[_Fit, ...]:
        """The fit before and after an edit of a block's output, at the first BatchNorm that it changes."""
        index = _layer_number(path)
        flow = Flow(self.flow.maps[0])
        flow.maps, flow.carried = self.flow.maps[: index + 1], self._carried[index]
        hook = self.model.get_submodule(path).register_forward_hook(lambda _, inputs, y: edit(inputs[0], y))
        try:
            with hook, self._measuring(edited=True):
                for layer, source in zip(self.model.model[index:], self.model.sources[index:], strict=True):
                    flow.run(layer, source)
        except _Reached as reached:
            return reached.args
        return ()


def _layer_number(path: str) -> int:
    return int(path.split(".")[1])


def _mosaic(model: YOLO, imgsz: int | None) -> Tensor:
    """The bundled photos as one picture, as training shows its own. Large models get it small, to save time."""
    side = imgsz or 640
    if not model.has_users_layers():  # Those may work at one size only.
        parameters = sum(parameter.numel() for parameter in model.parameters())
        side = min(side, 512 if parameters < 5e6 else 384 if parameters < 15e6 else 256)
    step = max(32, *model.strides)
    side = -(-side // step) * step
    photos: list[Any] = [
        cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR) for path in sorted(BUNDLED.glob("*.jpg"))
    ]
    tiles = [cv2.resize(photo, (side // 2, side // 2), interpolation=cv2.INTER_AREA) for photo in photos]
    mosaic = np.vstack([np.hstack(tiles[:2]), np.hstack(tiles[2:4])])
    planes = cv2.cvtColor(mosaic, cv2.COLOR_BGR2RGB if model.channels == 3 else cv2.COLOR_BGR2GRAY)
    return torch.from_numpy(planes).view(1, side, side, -1).permute(0, 3, 1, 2).contiguous() / 255


@torch.no_grad()
def check_statistics(model: YOLO, imgsz: int | None) -> bool:
    """Refuse a model that its BatchNorm statistics contradict. False if it has none that could tell."""
    trial = _Trial(model, _mosaic(model, imgsz))
    if len(trial.fits) < 10 or not np.median([fit.divergence for fit in trial.fits.values()]) < _NOISE:
        return False
    for path in trial.suspects():
        for sign, residual in (1, "with its input added to its output"), (-1, "without its residual"):
            if trial.fits_better(path, sign):
                raise _contradiction(model, path, f"they fit far better {residual}")
    # What attention over positions gives depends on the whole picture, in its own layer and the next.
    unsure = {*range(_STEM), *(_layer_number(path) + step for path in model.attention_blocks() for step in (0, 1))}
    for path, fit in trial.fits.items():
        if (index := _layer_number(path)) not in unsure and fit.is_unrelated():
            raise _contradiction(model, f"model.{index}", f"{path} recorded something other than what now reaches it")
    return True


def _contradiction(model: YOLO, path: str, evidence: str) -> EdgeAttnError:
    return EdgeAttnError(
        f"The checkpoint's BatchNorm statistics contradict edgeattn's rebuild at layer {path} "
        f"({type(model.get_submodule(path)).__name__}): {evidence}. The code that trained it probably changed a "
        "`forward`, which no checkpoint records. Give that code's folder as --fork DIR, with the training run's own "
        ".pt file."
    )
