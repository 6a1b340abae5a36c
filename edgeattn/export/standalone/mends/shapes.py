"""Sizes and ranges as plain numbers, which the tracer takes for constants."""

from __future__ import annotations

import sys
from typing import Any, Callable

import torch

Function = Callable[..., Any]


def untraced(original: Function, *args: Any, **kwargs: Any) -> Any:
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        return original(*args, **kwargs)
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def plain_size(original: Function, *args: Any, **kwargs: Any) -> Any:
    """The tracer makes a tensor of each size, which `round` refuses and `+=` changes for all who hold it.

    PyTorch's own functions expect that, and still get it.
    """
    caller: Any = sys._getframe(1)
    while caller.f_globals.get("__name__", "").endswith((".exporter", ".shapes")):
        caller = caller.f_back
    expects_tensors = caller.f_globals.get("__name__", "").startswith(("torch.", "torchvision."))
    return original(*args, **kwargs) if expects_tensors else untraced(original, *args, **kwargs)


def linspace(original: Function, *args: Any, **kwargs: Any) -> torch.Tensor:
    """The exporter's own divides by zero for one step."""
    if any(isinstance(value, torch.Tensor) for value in (*args, *kwargs.values())):
        return original(*args, **kwargs)
    return untraced(original, *args, **kwargs).clone()


def each(value: Any, count: int = 2) -> list[Any]:
    """A setting for each axis, from one for all or from those."""
    values = list(value) if isinstance(value, (tuple, list)) else [value]
    return [None if one is None else int(one) for one in values * (count // len(values))]
