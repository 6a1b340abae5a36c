"""The layers of a small fork. Some bear stock names and compute something else."""

import torch
from torch import nn
from torch.nn.functional import adaptive_avg_pool2d


class Conv(nn.Module):
    default_act = nn.SiLU()

    def __init__(self, inputs, outputs, kernel=3, stride=1):
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
        self.bn, self.act = nn.BatchNorm2d(outputs), self.default_act

    def forward(self, x):
        return self.act(self.bn(self.conv(x)))


class SPPF(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.cv2, self.m = Conv(2 * width, width, 1), nn.MaxPool2d(5, 1, 2)
        self.forward = self.forward_residual

    def forward_residual(self, x):
        return x + self.cv2(torch.cat([x, self.m(x)], 1))


class Gate(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(width, width, 3) / 4)

    def forward(self, x):
        kernel = torch.FloatTensor(*self.weight.shape[:2], 9).fill_(0).cuda()
        kernel[:, :, [0, 1, 2]] = self.weight
        local = nn.functional.conv2d(adaptive_avg_pool2d(x, 3), kernel.unflatten(2, (3, 3)), padding=1)
        return x * adaptive_avg_pool2d(local.sigmoid(), x.shape[2:])


class Odd(nn.Module):
    """Does what cannot be exported, as `trouble` says."""

    def __init__(self, trouble):
        super().__init__()
        self.trouble = trouble

    def forward(self, x):
        if self.trouble == "extension":
            import window_kernels_cuda

            return window_kernels_cuda.apply(x)
        if self.trouble == "numpy":
            return x * float(x.numpy().std())
        return x + torch.nonzero(x > 0.5).float().mean() / 64
