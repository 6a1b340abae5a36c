"""Writing into a part of a tensor."""

from __future__ import annotations

from typing import Any

import torch

from .shapes import Function, untraced

IN_PLACE = ("add_", "sub_", "mul_", "div_", "pow_", "neg_", "exp_", "clamp_", "sigmoid_", "tanh_", "relu_")


def _layout(x: torch.Tensor) -> list[tuple[int, int]]:
    return [(step, side) for step, side in zip(x.stride(), x.shape) if side > 1]


def _slices(whole: torch.Tensor, part: torch.Tensor) -> tuple[slice, ...] | None:
    """The index that takes `part` out of `whole`, where plain slices do."""
    offset, ranges = int(part.storage_offset() - whole.storage_offset()), {}
    for step, side in sorted(_layout(whole), reverse=True):
        start, offset = divmod(offset, step or 1)
        by, count = next(((own // step, n) for own, n in _layout(part) if step <= own < step * side), (1, 1))
        ranges[step, side] = slice(start, start + by * (count - 1) + 1, by)
    index = tuple(ranges.get(axis, slice(None)) for axis in zip(whole.stride(), whole.shape))
    same = _layout(whole[index]) == _layout(part) and whole[index].data_ptr() == part.data_ptr()
    return index if same and part.numel() < whole.numel() else None


def in_place(original: Function, part: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """`x[..., 0].mul_(2)` as an assignment. The exporter would leave `x` as it was."""
    whole = part._base
    if whole is None or not torch.jit.is_tracing() or not (index := untraced(_slices, whole, part)):
        return original(part, *args, **kwargs)
    result = original(part.clone(), *args, **kwargs)
    whole[index] = result.reshape(whole[index].shape)
    torch._C._set_value_trace(part, torch._C._get_value_trace(result))  # type: ignore[attr-defined]
    return part


def assign(original: Function, target: torch.Tensor, index: Any, value: Any) -> None:
    """`y[..., [0, 1, 7]] = x` as one assignment for each run of places. The exporter loses the axes before a list."""
    parts = index if isinstance(index, tuple) else ()
    lists = [at for at, part in enumerate(parts) if not (part is Ellipsis or isinstance(part, slice))]
    if len(lists) != 1 or not isinstance(parts[lists[0]], list) or any(type(x) is not int for x in parts[lists[0]]):
        return original(target, index, value)
    at = lists[0]
    axis = at - len(parts) if Ellipsis in parts[:at] else at
    places = [place % target.shape[axis] for place in parts[at]]
    value = torch.as_tensor(value, dtype=target.dtype).expand(untraced(target.__getitem__, index).shape)
    starts = [i for i, place in enumerate(places) if not i or place != places[i - 1] + 1]
    for start, stop in zip(starts, [*starts[1:], len(places)]):
        run = slice(places[start], places[stop - 1] + 1)
        original(target, (*parts[:at], run, *parts[at + 1 :]), value.narrow(axis, start, stop - start))
