"""Tracing a PyTorch module of our own process into a simplified ONNX graph."""

import onnx
import onnx_ir as ir
import torch

from edgeattn.core.errors import EdgeAttnError
from edgeattn.export.lowering import lower
from edgeattn.export.standalone.exporter import export
from edgeattn.export.standalone.layers import Refusal


def trace(model: torch.nn.Module, shape: tuple[int, ...]) -> ir.Model:
    try:
        return lower(onnx.load_from_string(export(model, torch.zeros(shape))))
    except Refusal as error:
        raise EdgeAttnError(f"{error}\nWrite its forward with plainer operators.") from error
