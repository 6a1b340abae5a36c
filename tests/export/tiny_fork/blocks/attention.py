from torch import nn

from ..models.common import Conv


class Tokens(nn.Module):
    """It was in models/old.py when the checkpoints were saved."""

    def __init__(self, width):
        super().__init__()
        self.attention, self.out = nn.MultiheadAttention(width, 2, batch_first=True), Conv(width, width, 1)

    def forward(self, x):
        tokens = x.flatten(2).transpose(1, 2)
        return self.out(x + self.attention(tokens, tokens, tokens)[0].transpose(1, 2).reshape(x.shape))
