"""The one call of PyTorch's ONNX exporter, with the mends in place."""

from __future__ import annotations

import io
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.onnx.utils
from torch import Tensor, nn
from torch.nn import functional

from .layers import Refusal, marked, place_of_error, reason
from .mends import convolutions, products, resizing, shapes, writing

_RELEASE = tuple(int(part) for part in torch.__version__.split(".")[:2])
_OPSET = 16 if _RELEASE >= (1, 12) else 14 if _RELEASE >= (1, 10) else 13
"""At 17, LayerNorm would become one operator, which TensorRT 8.5 lacks."""
_WEIGHTED = ("conv1d", "conv2d", "conv3d", "conv_transpose2d", "linear")
_one_at_a_time = threading.Lock()


@contextmanager
def _replaced(model: nn.Module, stand_ins: dict[tuple[Any, str], Any], tracing: bool) -> Iterator[None]:
    """Replace functions, also where the model's files or layers hold them under a name of their own.

    A stand-in gets the original as its first argument, and serves only this thread, in or out of the tracer.
    """
    thread = threading.get_ident()
    files = {type(module).__module__ for module in model.modules()}
    holders = [*model.modules(), *(sys.modules[name] for name in files if name in sys.modules)]

    def guard(stand_in: Any, original: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            active = threading.get_ident() == thread and torch.jit.is_tracing() == tracing
            return (partial(stand_in, original) if active else original)(*args, **kwargs)

        return call

    with ExitStack() as stack:
        swaps = {}
        for (owner, name), stand_in in stand_ins.items():
            with suppress(AttributeError, RuntimeError):  # This environment does not have it.
                original = getattr(owner, name)
                swaps[id(original)] = guard(stand_in, original)
                stack.enter_context(patch.object(owner, name, swaps[id(original)]))
        for holder in holders:
            for name, value in list(vars(holder).items()):
                if id(value) in swaps:
                    stack.enter_context(patch.object(holder, name, swaps[id(value)]))
        yield


def _stand_ins() -> dict[tuple[Any, str], Any]:
    found: dict[tuple[Any, str], Any] = {
        # nn.MultiheadAttention and nn.TransformerEncoderLayer leave their fused path if this is true.
        (torch.overrides, "has_torch_function"): lambda *_: True,
        (Tensor, "size"): shapes.plain_size,
        (Tensor, "numel"): shapes.plain_size,
        (Tensor, "__setitem__"): writing.assign,
        **{(Tensor, name): writing.in_place for name in writing.IN_PLACE},
        (functional, "interpolate"): resizing.interpolate,
        (functional, "fold"): convolutions.fold,
        (functional, "scaled_dot_product_attention"): products.attention,
        (torch, "linspace"): shapes.linspace,
        (torch, "einsum"): products.einsum,
        (Tensor, "unflatten"): products.unflatten,
        (torch.ops.torchvision, "deform_conv2d"): convolutions.deform_conv2d,
    }
    for kind, rank in ((kind, rank) for kind in ("avg", "max") for rank in (1, 2, 3)):
        found[functional, f"adaptive_{kind}_pool{rank}d"] = resizing.adaptive_pool(kind, rank)
    if _OPSET < 16:
        found.update({(functional, "grid_sample"): convolutions.grid_sample})
        found.update({(torch, "amax"): resizing.amax, (Tensor, "amax"): resizing.amax})
    return found


class _WeightsAreComputed(BaseException):
    """Not an Exception, which a layer might catch."""


def _stop_at_computed(original: Any, input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if not isinstance(weight, nn.Parameter):
        raise _WeightsAreComputed
    return original(input, weight, *args, **kwargs)


def _with_computed_weights(model: nn.Module, example: Tensor) -> Any:
    """A stand-in that makes a constant of each weight that is the same for unlike images, however it is computed."""
    runs: list[list[Tensor]] = []

    def record(original: Any, input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not isinstance(weight, nn.Parameter):
            runs[-1].append(weight.detach().clone())
        return original(input, weight, *args, **kwargs)

    noise = torch.rand(example.shape, generator=torch.Generator().manual_seed(0))
    with _replaced(model, {**_stand_ins(), **{(functional, name): record for name in _WEIGHTED}}, tracing=False):
        for image in (example, noise, torch.ones_like(example)):
            runs.append([])
            model(image.clone())
    fixed = iter(
        [first if all(torch.equal(first, other) for other in others) else None for first, *others in zip(*runs)]
    )

    def call(original: Any, input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        known = weight if isinstance(weight, nn.Parameter) else next(fixed, None)
        if known is None and original.__name__ == "conv2d":
            return convolutions.conv_as_product(input, weight, *args, **kwargs)
        return original(input, weight if known is None else known, *args, **kwargs)

    return call


def _export(model: nn.Module, example: Tensor, weighted: Any, stacks: bool) -> bytes:
    """Uses the TorchScript exporter, which PyTorch has deprecated.

    Its successor is much slower (docs/architecture.md), starts at opset 18, and needs a recent PyTorch and onnxscript,
    which a fork's environment seldom has.
    """
    file: Any = io.BytesIO()
    options: dict[str, Any] = {"dynamo": False} if _RELEASE >= (2, 5) else {}
    options["do_constant_folding"] = _RELEASE >= (2, 0)  # Earlier, it gives an indexed constant the wrong shape.
    stand_ins = {**_stand_ins(), **{(functional, name): weighted for name in _WEIGHTED}}
    with ExitStack() as stack:
        stack.enter_context(_replaced(model, stand_ins, tracing=True))
        stack.enter_context(patch.object(Tensor, "shape", property(lambda x: x.size())))
        for name, module in list(sys.modules.items()):
            if name.startswith("torch.onnx.") and "_add_onnxscript_fn" in getattr(module, "__dict__", ()):
                # This step has nothing to add here, and is the only one that needs the onnx package.
                stack.enter_context(patch.object(module, "_add_onnxscript_fn", lambda content, *_: content))
        torch.onnx.export(
            model, (example.clone(),), file, input_names=["images"], opset_version=_OPSET, verbose=stacks, **options
        )
    return file.getvalue()


def export(model: nn.Module, example: Tensor, stacks: bool = False) -> bytes:
    """The traced graph. With `stacks`, which prints it too, each node's doc string holds the calls that made it."""
    with _one_at_a_time, warnings.catch_warnings(), torch.no_grad(), marked(model):
        # Shapes are static, so the tracer's warnings about them do not apply, and the result is checked.
        warnings.simplefilter("ignore")
        try:
            with suppress(_WeightsAreComputed):
                return _export(model, example, _stop_at_computed, stacks)
            return _export(model, example, _with_computed_weights(model, example), stacks)
        except Exception as error:
            raise Refusal(f"{place_of_error(error)} cannot be exported to ONNX: {reason(error)}") from error
