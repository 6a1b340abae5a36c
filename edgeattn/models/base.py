"""What every layer declares, so that it can be recognised in a checkpoint, saved and folded."""

from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor, nn

from edgeattn.core.errors import EdgeAttnError


class Block(nn.Module):
    """A layer whose arithmetic follows from its children, its own tensors and its `settings`.

    A stored layer is rebuilt from those without calling `__init__`, so `forward` may read nothing else. The class
    name and the declarations below are part of the checkpoint format.
    """

    parts: ClassVar[tuple[str, ...]] = ()
    """Children and tensors it must have. A dotted path tells apart two forms of one name."""
    optional_parts: ClassVar[tuple[str, ...]] = ()
    training_parts: ClassVar[tuple[str, ...]] = ()
    """Children that only another trainer's loss uses. They are left out, whatever they hold."""
    tables: ClassVar[tuple[str, ...]] = ()
    """Tensors that it must have and that are not learnt."""
    implied: ClassVar[tuple[str, ...]] = ()
    """Classes of weightless children that others store, and whose work `forward` does itself."""
    only_inside: ClassVar[str] = ""
    """The parent that fixes its meaning, where forks disagree on what the layer alone returns."""
    settings: ClassVar[dict[str, Any]] = {}
    """Attributes that `forward` reads, each with its value when none is stored; `...` if one must be."""
    formula: ClassVar[str] = ""

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    @classmethod
    def implies(cls, kinds: set[str]) -> bool:
        """Whether stored weightless children of these classes agree with what `forward` does."""
        return kinds.issubset(cls.implied)

    def restored(self) -> None:
        """Finish a rebuilt layer, or raise ValueError if what was stored is not this form."""

    def folded(self) -> nn.Module:
        """An equivalent layer for inference. Children are already folded; `self` may be changed."""
        return self

    def arithmetic(self) -> str:
        """The formula, with this layer's own figures."""
        return self.formula


class AttentionBlock(Block):
    """A layer of the registry: built as `cls(channels, ...)`, it keeps the shape of its input."""

    variants: ClassVar[dict[str, dict[str, Any]]] = {"": {}}
    """The arguments that give each distinct arithmetic, by a short label."""


def is_ours(kind: type) -> bool:
    """Whether this is one of the package's blocks. A user's subclass is not: its `forward` may differ."""
    return issubclass(kind, Block) and kind.__module__.startswith("edgeattn.")


OPEN_GATE = 4.0
"""The logit at which a new sigmoid gate starts: it passes 98% of its input and can still learn."""


def start_constant(layer: Any, value: float = 0.0) -> None:
    """Make a convolution, linear or normalising layer give `value` whatever its input."""
    nn.init.zeros_(layer.weight)
    if layer.bias is not None:
        nn.init.constant_(layer.bias, value)


def average(x: Tensor) -> Tensor:
    return x.mean((2, 3), keepdim=True)


def reduced(channels: int, ratio: int) -> int:
    if not 1 <= ratio <= channels:
        raise EdgeAttnError(f"{channels} channels cannot be reduced {ratio} times. Use a ratio from 1 to {channels}.")
    return channels // ratio


def check_divides(parts: int, what: str, width: int) -> None:
    if parts < 1 or width % parts:
        raise EdgeAttnError(f"{parts} {what} do not divide a width of {width}. Choose a number that does.")


def check_choice(what: str, value: object, choices: Any) -> None:
    if value not in choices:
        raise EdgeAttnError(f"There is no {what} {value!r}. Choose from: {', '.join(choices)}.")
