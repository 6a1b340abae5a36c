"""A model of two levels, and several kinds of head."""

import torch
from torch import nn

from .common import SPPF, Conv, Gate


def centres(x):
    rows, columns = torch.meshgrid(torch.arange(x.shape[-2]), torch.arange(x.shape[-1]), indexing="ij")
    return torch.stack([columns, rows]).float() + 0.5


class Detect(nn.Module):
    """Distances to the four sides, as in YOLOv8."""

    def __init__(self, nc, width):
        super().__init__()
        self.nc = nc
        self.cv2, self.cv3 = (nn.ModuleList(nn.Conv2d(width, count, 1) for _ in range(2)) for count in (64, nc))

    def forward(self, maps):
        levels = []
        for x, box, score, stride in zip(maps, self.cv2, self.cv3, (8, 16), strict=True):
            sides = (box(x).unflatten(1, (4, 16)).softmax(2) * torch.arange(16.0)[:, None, None]).sum(2)
            low, high = centres(x) - sides[:, :2], centres(x) + sides[:, 2:]
            levels.append(torch.cat([(low + high) / 2 * stride, (high - low) * stride, score(x).sigmoid()], 1))
        return torch.cat([level.flatten(2) for level in levels], 2), maps


class Landmarks(nn.Module):
    """A decoding of its own, written in place: box, objectness, one landmark, classes."""

    def __init__(self, nc, width):
        super().__init__()
        self.nc, self.m = nc, nn.ModuleList(nn.Conv2d(width, 7 + nc, 1) for _ in range(2))
        self.inplace, self.anchor_grid = True, None

    def forward(self, maps):
        assert self.inplace, "As in YOLOv7's keypoint head, the other way of decoding is broken."
        levels = []
        for x, conv, stride in zip(maps, self.m, (8, 16), strict=True):
            y, at = conv(x).permute(0, 2, 3, 1).sigmoid(), centres(x).permute(1, 2, 0)
            y[..., 0:2] = (y[..., 0:2] - 0.5 + at) * stride
            y[..., 2:4] = y[..., 2:4].exp() * stride
            y[..., 5:7] = (y[..., 5:7] + at) * stride
            levels.append(y.flatten(1, 2))
        return torch.cat(levels, 1), maps


class EndToEnd(Detect):
    def forward(self, maps):
        rows = super().forward(maps)[0].transpose(1, 2)
        centre, size, scores = rows.split([2, 2, self.nc], 2)
        return self.postprocess(torch.cat([centre - size / 2, centre + size / 2, scores], 2)), maps

    @staticmethod
    def postprocess(rows):
        score, class_id = rows[..., 4:].max(2, keepdim=True)
        best = score.topk(10, 1).indices.expand(-1, -1, 6)
        return torch.cat([rows[..., :4], score, class_id], 2).gather(1, best)


class Extra(Detect):
    """Columns of a task's own follow the classes."""

    def __init__(self, nc, width, columns):
        super().__init__(nc, width)
        self.cv4 = nn.ModuleList(nn.Conv2d(width, columns, 1) for _ in range(2))

    def forward(self, maps):
        levels = zip(maps, self.cv4, (8, 16), strict=True)
        extra = torch.cat([self.decode(conv(x), stride).flatten(2) for x, conv, stride in levels], 2)
        return torch.cat([super().forward(maps)[0], extra], 1), maps


class Segment(Extra):
    def __init__(self, nc, width):
        super().__init__(nc, width, width)
        self.nm, self.proto = width, nn.Sequential(nn.Upsample(scale_factor=2), Conv(width, width))

    def decode(self, y, stride):
        return y

    def forward(self, maps):
        return super().forward(maps)[0], (maps, self.proto(maps[0]))


class Pose(Extra):
    """As in early YOLOv8, the sigmoid is taken in place."""

    def __init__(self, nc, width):
        super().__init__(nc, width, 6)
        self.kpt_shape = (2, 3)

    def decode(self, y, stride):
        y[:, 2::3].sigmoid_()
        for axis, centre in enumerate(centres(y)):
            y[:, axis::3] = (2 * y[:, axis::3] + centre - 0.5) * stride
        return y


class OBB(Extra):
    """A decoding of its own: the box turns about its centre."""

    def __init__(self, nc, width):
        super().__init__(nc, width, 1)
        self.ne = 1

    def decode(self, y, stride):
        return y.sigmoid()


class Classify(Detect):
    pass


class Model(nn.Module):
    def __init__(self, config=None, head=Detect, extra=None):
        super().__init__()
        stem = nn.Sequential(Conv(3, 8, 3, 2), Conv(8, 8, 3, 2), Conv(8, 16, 3, 2))
        self.model = nn.Sequential(stem, Gate(16), Conv(16, 16, 3, 2), SPPF(16), extra or Conv(16, 16), head(3, 16))
        self.stride, self.names = torch.tensor([8.0, 16.0]), {0: "cat", 1: "dog", 2: "bird"}

    def forward(self, x):
        fine = self.model[1](self.model[0](x))
        return self.model[5]([fine, self.model[4](self.model[3](self.model[2](fine)))])
