"""Choosing one convolution's INT8 weights so that its output stays close to the FP32 model's."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from edgeattn.calibration.ranges import STEPS, as_scale
from edgeattn.graph.editing import attribute, dims, operand

_DAMPING, _BLOCK, POSITIONS_A_PRODUCT = 0.02, 64, 1024


class Rounded(NamedTuple):
    weight: np.ndarray
    """Whole multiples of `scale`."""
    bias: np.ndarray
    """Corrected for the mean error that rounding leaves."""
    scale: np.ndarray


def patches(conv: ir.Node, x: np.ndarray, at: tuple[np.ndarray, ...]) -> np.ndarray:
    """What the kernel covers in `x` at the output positions `at` (image, row, column): [groups, taps, positions]."""
    kernel = dims(operand(conv, 1))[2:]
    top, left, bottom, right = attribute(conv, "pads", [0] * 4)
    stride, dilation = (attribute(conv, name, [1, 1]) for name in ("strides", "dilations"))
    x = np.pad(x, ((0, 0), (0, 0), (top, bottom), (left, right))) if top + left + bottom + right else x
    _, channels, height, width = x.shape
    taps = (np.arange(kernel[0])[:, None] * dilation[0] * width + np.arange(kernel[1]) * dilation[1]).ravel()
    planes = x.transpose(1, 0, 2, 3).reshape(channels, -1)
    corners = (at[0] * height + at[1] * stride[0]) * width + at[2] * stride[1]
    covered = planes.take(taps[:, None] + corners, axis=1)
    return covered.reshape(attribute(conv, "group", 1), -1, len(corners))


class Moments:
    """The mean and covariance of a convolution's input patches, summed in blocks large enough to multiply quickly."""

    def __init__(self, groups: int, taps: int) -> None:
        self._count, self._pending = 0, list[np.ndarray]()
        self._sum, self._products = np.zeros((groups, taps)), np.zeros((groups, taps, taps), np.float32)

    def add(self, x: np.ndarray) -> None:
        self._pending.append(x)
        if sum(block.shape[2] for block in self._pending) >= POSITIONS_A_PRODUCT:
            self._flush()

    def _flush(self) -> None:
        if self._pending:
            x, self._pending = np.concatenate(self._pending, axis=2), []
            self._count += x.shape[2]
            self._sum += x.sum(axis=2)
            self._products += x @ x.swapaxes(1, 2)

    def quantize(self, weight: np.ndarray, bias: np.ndarray) -> Rounded:
        self._flush()
        mean, covariance = (self._sum / self._count).astype(np.float32), self._products / self._count
        covariance -= mean[:, :, None] * mean[:, None]
        taps = np.arange(mean.shape[1])
        variance = covariance[:, taps, taps].clip(0)
        # The fewer positions there are for each tap, the less their correlations are believed.
        doubt = (_DAMPING + len(taps) / self._count) * (variance + variance.mean(axis=1, keepdims=True)) / 2
        covariance[:, taps, taps] += doubt + 1e-3 * mean**2 + 1e-12
        rows = weight.reshape(len(mean), -1, len(taps))
        scale = as_scale(np.abs(rows).max(axis=2) / STEPS)
        rounded = scale[..., None] * _round(rows / scale[..., None], covariance, np.argsort(-variance.sum(axis=0)))
        shift = (rounded - rows) @ mean[:, :, None]
        parts = rounded.reshape(weight.shape), bias - shift.ravel(), scale.ravel()
        return Rounded(*(part.astype(np.float32) for part in parts))


def _round(steps: np.ndarray, covariance: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Round tap by tap, letting each make up for the errors so far.

    This is GPTQ (Frantar et al., 2022) in its LDLQ form (Chee et al., 2023), which needs no matrix inverse.
    """
    factor = np.linalg.cholesky(covariance.take(order[::-1], axis=1).take(order[::-1], axis=2))
    factor /= np.diagonal(factor, axis1=1, axis2=2)[:, None].copy()
    feedback = factor[:, ::-1, ::-1].swapaxes(1, 2)
    exact = np.ascontiguousarray(steps.swapaxes(1, 2)[:, order])
    errors = np.zeros_like(exact)
    for start in range(0, len(order), _BLOCK):
        block = slice(start, start + _BLOCK)
        rows = np.ascontiguousarray(feedback[:, block, : block.stop])
        aims = exact[:, block] + rows[..., :start] @ errors[:, :start]
        for tap in range(start, start + aims.shape[1]):
            aim = aims[:, tap - start] + (rows[:, tap - start, None, start:tap] @ errors[:, start:tap])[:, 0]
            errors[:, tap] = exact[:, tap] - np.rint(aim).clip(-STEPS, STEPS)
    return np.rint(exact - errors)[:, np.argsort(order)].swapaxes(1, 2)
