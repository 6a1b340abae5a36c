"""Bounds on what a config may ask for, so that a slip of the keyboard is an error and not a frozen machine."""

import math
from typing import Any

import numpy as np
import torch
import yaml
from torch import nn
from torch.overrides import TorchFunctionMode

from edgeattn.core.errors import EdgeAttnError

MAX_ROWS, MAX_REPEATS, MAX_WIDTH, MAX_CLASSES = 500, 64, 8192, 50_000
_MAX_VALUES, _MAX_DEPTH = 200_000, 16
_MAX_WEIGHTS = 500_000_000
_MAX_SIZES = {"kernel_size": 127, "padding": 127, "dilation": 127, "scale_factor": 32, "size": 1024}


def check_yaml(root: yaml.Node | None) -> None:
    """Raise ValueError if aliases make a document endless or huge."""
    pending, count = [(root, 0)], 0
    while pending:
        node, depth = pending.pop()
        inner: Any = node.value if isinstance(node, yaml.CollectionNode) else []
        inner = [one for pair in inner for one in pair] if isinstance(node, yaml.MappingNode) else inner
        if (count := count + len(inner)) > _MAX_VALUES or depth > _MAX_DEPTH:
            raise ValueError(f"it holds over {_MAX_VALUES:,} values, or nests them over {_MAX_DEPTH} deep")
        pending += [(one, depth + 1) for one in inner]


class WeightBudget(TorchFunctionMode):
    """Counts the tensors that layers make, before their memory is taken."""

    spent = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.empty, torch.ones, torch.zeros) and args:
            self.spent += math.prod(args[0] if isinstance(args[0], tuple | list) else args)
            if self.spent > _MAX_WEIGHTS:
                raise EdgeAttnError(f"the model would pass {_MAX_WEIGHTS:,} weights. Check its widths and its scale.")
        return func(*args, **kwargs or {})


def check_sizes(layer: nn.Module) -> None:
    for module in layer.modules():
        for name, most in _MAX_SIZES.items():
            value = vars(module).get(name)
            if isinstance(value, int | float | tuple | list) and not np.all(np.less_equal(value, most)):
                raise EdgeAttnError(f"its {name} is {value}, and can be at most {most}.")
