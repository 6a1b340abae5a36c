"""Attention as matrix products."""

from __future__ import annotations

import math
import string
from typing import Any

import torch
from torch import Tensor

from .shapes import Function


def attention(
    _: Function,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: Any = None,
    **rest: Any,
) -> Tensor:
    scores = query * (query.shape[-1] ** -0.5 if scale is None else scale) @ key.transpose(-2, -1)
    if is_causal:
        rows, columns = scores.shape[-2:]
        attn_mask = torch.arange(rows)[:, None] >= torch.arange(columns)
    if attn_mask is not None:
        scores = scores.masked_fill(~attn_mask, -math.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
    return scores.softmax(-1) @ value


def einsum(original: Function, equation: Any, *operands: Any) -> Tensor:
    """As matrix products. TensorRT's Einsum takes no ellipsis, capital letter or third operand."""
    tensors = list(operands[0]) if isinstance(operands[0], (list, tuple)) else list(operands)
    left, arrow, result = str(equation).replace(" ", "").partition("->")
    spare = "".join(letter for letter in string.ascii_letters if letter not in left)
    counts = [x.dim() - len(term) + 3 if "..." in term else 0 for term, x in zip(left.split(","), tensors)]
    terms = [term.replace("...", spare[:count][::-1]) for term, count in zip(left.split(","), counts)]
    result = result if arrow else "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    result = result.replace("...", spare[: max(counts)][::-1])
    if not isinstance(equation, str) or any(len(set(term)) < len(term) for term in terms):
        return original(equation, *operands)
    size = {c: n for term, x in zip(terms, tensors) for c, n in zip(term, x.shape) if n > 1}
    # An axis of size 1 broadcasts, which is the same as its being absent.
    terms = ["".join(c for c, n in zip(term, x.shape) if n > 1) for term, x in zip(terms, tensors)]

    def arrange(x: Tensor, term: str, *groups: Any) -> Tensor:
        """One axis for each group of letters, summed over the other letters."""
        order = [term.index(c) for group in groups for c in group]
        x = x.reshape([size[c] for c in term] + [1]).permute(
            order + [i for i in range(len(term) + 1) if i not in order]
        )
        shape = [math.prod(size[c] for c in group) for group in groups]
        return x.reshape(shape) if len(order) == len(term) else x.reshape([*shape, -1]).sum(-1)

    x, held = tensors[0], terms[0]
    for at, (y, term) in enumerate(zip(tensors[1:], terms[1:]), 2):
        needed = result + "".join(terms[at:])
        batch, inner = ([c for c in held if c in term and (c in needed) == kept] for kept in (True, False))
        rows, columns = ([c for c in a if c not in b and c in needed] for a, b in ((held, term), (term, held)))
        x = arrange(x, held, batch, rows, inner) @ arrange(y, term, batch, inner, columns)
        held = "".join(batch + rows + columns)
    return arrange(x, held, *([c] if c in size else [] for c in result))


def unflatten(_: Function, input: Tensor, dim: int, sizes: Any) -> Tensor:
    shape, axis = input.shape, dim % input.dim()
    return input.reshape(*shape[:axis], *map(int, sizes), *shape[axis + 1 :])
