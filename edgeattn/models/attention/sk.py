"""The selective kernel unit (Li et al., CVPR 2019), with two branches."""

from torch import Tensor, nn
from torch.nn import functional as F

from edgeattn.models.attention.gated import CHANNELS, Connectable, Link
from edgeattn.models.base import average, reduced, start_constant
from edgeattn.models.registry import register


@register(rows=True)
class SK(Connectable):
    """Both branches start as identity kernels, but their BatchNorm and ReLU keep it from being the identity."""

    parts = ("conv2", "bn2", "conv2g", "bn2g", "conv_fc1", "bn_fc1", "conv_fc2")
    formula = "Y = T1 U1 + T2 U2, for 3x3 branches U of dilation 1 and 2, and T a softmax across them"

    def __init__(self, channels: int, reduction: int = 16) -> None:
        super().__init__()
        hidden = reduced(channels, reduction)
        self.conv2, self.bn2 = nn.Conv2d(channels, channels, 3, padding=1, bias=False), nn.BatchNorm2d(channels)
        self.conv2g = nn.Conv2d(channels, channels, 3, padding=2, dilation=2, bias=False)
        self.bn2g = nn.BatchNorm2d(channels)
        self.conv_fc1, self.bn_fc1 = nn.Conv2d(channels, hidden, 1, bias=False), nn.BatchNorm2d(hidden)
        self.conv_fc2 = nn.Conv2d(hidden, 2 * channels, 1, bias=False)
        nn.init.dirac_(self.conv2.weight)
        nn.init.dirac_(self.conv2g.weight)
        start_constant(self.conv_fc2)

    def attend(self, x: Tensor, link: Link) -> tuple[Tensor, list[Tensor]]:
        near, far = self.bn2(self.conv2(x)).relu(), self.bn2g(self.conv2g(x)).relu()
        hidden, norm = self.conv_fc1(link(CHANNELS, average(near + far))), self.bn_fc1
        if self.training and len(x) == 1:  # One picture has no batch statistics.
            hidden = F.batch_norm(hidden, norm.running_mean, norm.running_var, norm.weight, norm.bias, eps=norm.eps)
        else:
            hidden = norm(hidden)
        for_near, for_far = self.conv_fc2(hidden.relu()).chunk(2, 1)
        # A softmax over two values is the sigmoid of their difference.
        y = far + (near - far) * (for_near - for_far).sigmoid()
        return y, [average(y)]
