"""Convolutions whose taps or kernel follow the image."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .. import LATE_DOMAIN
from .shapes import Function, each


def fold(
    _: Function, input: Tensor, output_size: Any, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1
) -> Tensor:
    size, kernel, dilation, padding, stride = map(each, (output_size, kernel_size, dilation, padding, stride))
    spans = [n + 2 * p - d * (k - 1) - 1 for n, p, d, k in zip(size, padding, dilation, kernel)]
    taps, (rows, columns) = kernel[0] * kernel[1], (span // step + 1 for span, step in zip(spans, stride))
    spare = [span % step for span, step in zip(spans, stride)]
    spread = torch.tensor([[float(i == j) for j in range(taps)] for i in range(taps)]).reshape(taps, 1, *kernel)
    summed = torch.conv_transpose2d(
        input.reshape(-1, taps, rows, columns), spread, None, stride, padding, spare, 1, dilation
    )
    return summed.reshape(*input.shape[:-2], -1, *size)


def deform_conv2d(
    _: Function, x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Any, *settings: Any
) -> Tensor:
    """Sample where each tap of the kernel lands, then weigh the taps with a 1x1 convolution."""
    stride_y, stride_x, pad_y, pad_x, gap_y, gap_x, groups, fields, masked = map(int, settings)
    (batch, channels, height, width), (rows, columns) = x.shape, offset.shape[2:]
    outputs, __, kernel_y, kernel_x = weight.shape
    taps = [(i * gap_y - pad_y, j * gap_x - pad_x) for i in range(kernel_y) for j in range(kernel_x)]
    ys = torch.tensor([[[(2 * (i + r * stride_y) + 1) / height - 1] for r in range(rows)] for i, _j in taps])
    xs = torch.tensor([[[(2 * (j + c * stride_x) + 1) / width - 1 for c in range(columns)]] for _i, j in taps])
    shift = offset.reshape(batch * fields, len(taps), 2, rows, columns)
    grid = torch.stack([shift[:, :, 1] * (2 / width) + xs, shift[:, :, 0] * (2 / height) + ys], -1)
    sampled = functional.grid_sample(
        x.reshape(batch * fields, -1, height, width), grid.reshape(batch * fields, -1, columns, 2), align_corners=False
    )
    if masked:
        sampled = sampled * mask.reshape(batch * fields, 1, -1, columns)
    sampled = sampled.reshape(batch, channels * len(taps), rows, columns)
    return functional.conv2d(sampled, weight.reshape(outputs, -1, 1, 1), bias, groups=groups)


def conv_as_product(
    x: Tensor, weight: Tensor, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: Any = 1
) -> Tensor:
    """For a kernel that depends on the image, which TensorRT's convolution does not take."""
    (outputs, _, *kernel), (batch, _, *size) = weight.shape, x.shape
    stride, dilation, groups = each(stride), each(dilation), int(groups)
    reach = [gap * (side - 1) for gap, side in zip(dilation, kernel)]
    pads = (
        [span * (padding == "same") for span in reach] if isinstance(padding, str) else [2 * p for p in each(padding)]
    )
    rows, columns = ((n + pad - span - 1) // step + 1 for n, pad, span, step in zip(size, pads, reach, stride))
    x = functional.pad(x, [side for pad in pads[::-1] for side in (pad // 2, pad - pad // 2)]) if any(pads) else x
    taps = [
        x[:, :, i : i + (rows - 1) * stride[0] + 1 : stride[0], j : j + (columns - 1) * stride[1] + 1 : stride[1]]
        for i in range(0, reach[0] + 1, dilation[0])
        for j in range(0, reach[1] + 1, dilation[1])
    ]
    y = weight.reshape(1, groups, outputs // groups, -1) @ torch.stack(taps, 2).reshape(
        batch, groups, -1, rows * columns
    )
    y = y.reshape(batch, outputs, rows, columns)
    return y if bias is None else y + bias.reshape(-1, 1, 1)


def grid_sample(
    original: Function,
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: Any = None,
) -> Tensor:
    class GridSample(torch.autograd.Function):
        @staticmethod
        def forward(_: Any, x: Tensor, at: Tensor) -> Tensor:
            return original(x, at, mode, padding_mode, bool(align_corners))

        @staticmethod
        def symbolic(graph: Any, x: Any, at: Any) -> Any:
            settings = {"mode_s": mode, "padding_mode_s": padding_mode, "align_corners_i": int(bool(align_corners))}
            return graph.op(f"{LATE_DOMAIN}::GridSample", x, at, **settings).setType(x.type().with_sizes(list(shape)))

    shape = input.shape[:2] + grid.shape[1:-1]
    return GridSample.apply(input, grid)
