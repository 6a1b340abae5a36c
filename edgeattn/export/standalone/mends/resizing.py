"""Pooling and resizing."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .shapes import Function, each


def _along(x: Tensor, axis: int, matrix: Any) -> Tensor:
    """Multiply one axis by a constant [old size, new size] matrix."""
    return (x.transpose(axis, -1) @ torch.tensor(matrix, dtype=x.dtype)).transpose(axis, -1)


def adaptive_pool(kind: str, rank: int) -> Function:
    def pool(original: Function, input: Tensor, output_size: Any, return_indices: bool = False) -> Any:
        if return_indices:
            return original(input, output_size, True)
        x, old = input, input.shape
        new = {axis: side or old[axis] for axis, side in zip(range(-rank, 0), each(output_size, rank))}
        pooled = [axis for axis, side in new.items() if side != old[axis]]
        if all(new[axis] == 1 for axis in pooled):
            return (torch.mean if kind == "avg" else torch.amax)(x, pooled, keepdim=True) if pooled else x
        if not any(old[axis] % new[axis] for axis in pooled):
            return getattr(functional, f"{kind}_pool{rank}d")(x, [old[axis] // side for axis, side in new.items()])
        for axis in pooled:
            size, count = old[axis], new[axis]
            windows = [range(at * size // count, -(-(at + 1) * size // count)) for at in range(count)]
            if kind == "avg":
                x = _along(x, axis, [[(at in window) / len(window) for window in windows] for at in range(size)])
            else:  # A short window repeats its last element.
                longest = max(map(len, windows))
                picks = [window[min(at, len(window) - 1)] for window in windows for at in range(longest)]
                x = x.transpose(axis, -1).index_select(-1, torch.tensor(picks))
                x = torch.amax(x.reshape(*x.shape[:-1], count, longest), [-1]).transpose(axis, -1)
        return x

    return pool


def interpolate(
    original: Function,
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    *a: Any,
    **k: Any,
) -> Tensor:
    """Cubic and antialiased resizing work on one axis at a time, so each is a matrix: that of resizing an identity."""
    if input.dim() != 4 or not (mode in ("bicubic", "nearest-exact") or k.get("antialias") or any(a[2:])):
        return original(input, size, scale_factor, mode, *a, **k)
    factors = scale_factor if isinstance(scale_factor, (tuple, list)) else [scale_factor] * 2
    for axis, side, factor in zip((-2, -1), each(size), factors):
        count = input.shape[axis]
        identity = torch.eye(count)[None, None]
        resized = original(identity, side and (count, side), factor and (1.0, float(factor)), mode, *a, **k)
        input = _along(input, axis, resized[0, 0].tolist())
    return input


def amax(_: Function, input: Tensor, dim: Any, keepdim: bool = False) -> Tensor:
    for axis in sorted(
        (axis % input.dim() for axis in (dim if isinstance(dim, (list, tuple)) else [dim])), reverse=True
    ):
        input = input.max(axis, keepdim)[0]
    return input
