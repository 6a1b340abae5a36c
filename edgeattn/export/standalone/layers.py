"""Telling which layer, and which line of its source, an error or a traced operator came from."""

from __future__ import annotations

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from .stacks import frames_of, layers_in, place


class Refusal(Exception):
    """Its message is for the user."""


@contextmanager
def marked(model: nn.Module) -> Iterator[None]:
    """Put a frame that bears each layer's name on the call stack.

    The tracer records stacks in every release of PyTorch, and the layers' names only in recent ones.
    """

    def mark(path: str, module: nn.Module) -> Any:
        forward = module.forward

        def call(*args: Any, **kwargs: Any) -> Any:
            return forward(*args, **kwargs)

        call.__code__ = call.__code__.replace(co_filename=f"<layer {path} ({type(module).__name__})>")
        return call

    modules = {module: vars(module).get("forward") for module in model.modules()}
    for path, module in list(model.named_modules())[1:]:
        vars(module)["forward"] = mark(path, module)
    try:
        yield
    finally:
        for module, stored in modules.items():
            vars(module).pop("forward", None)
            if stored is not None:
                vars(module)["forward"] = stored


def place_of_error(error: BaseException) -> str:
    """Where `error` was raised or, if the exporter raised it, where the operator that it was working on was called."""
    steps = list(traceback.walk_tb(error.__traceback__))
    nodes = [value for frame, _ in steps for value in frame.f_locals.values() if isinstance(value, torch._C.Node)]
    stacks = [[(frame.f_code.co_filename, line) for frame, line in steps], frames_of(str(error))]
    stacks += [frames_of(str(node.sourceRange())) for node in nodes[-1:]]
    return next((place(frames) for frames in stacks if layers_in(frames)), "The model")


def reason(error: BaseException) -> str:
    line = str(error).strip().partition("\n")[0].partition(" Please feel free")[0].partition("  [Caused by")[0]
    return f"{type(error).__name__}: {line[:400]}"


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, (list, tuple, dict)):
        return [x for item in (value.values() if isinstance(value, dict) else value) for x in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []
