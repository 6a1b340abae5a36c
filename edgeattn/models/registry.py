"""The one table of layer names: what checkpoints call each layer, and what configs do."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

Maker = TypeVar("Maker", bound=Callable[..., Any])


@dataclass(frozen=True)
class Entry:
    make: Any
    """The class, or for a config's row a function that makes the layer."""
    stored: tuple[str, ...]
    """The class names under which other projects pickle it."""
    rows: tuple[str, ...]
    """The names by which a config's row asks for it."""
    stock: bool
    """Whether it is a part of stock YOLO, so that its arithmetic needs no mention."""
    mark: str
    """A key that tells its weights from those of the other layers that share its stored name."""


LAYERS: dict[str, Entry] = {}
"""By the name that edgeattn's own checkpoints store."""


def register(
    *stored: str, rows: bool | tuple[str, ...] = (), stock: bool = False, mark: str = ""
) -> Callable[[Maker], Maker]:
    """Enter a layer under the `stored` names. `rows=True` lets a config name it as edgeattn does."""

    def enter(make: Maker) -> Maker:
        names = rows if isinstance(rows, tuple) else (make.__name__,) * rows
        LAYERS[make.__name__] = Entry(make, stored, names, stock, mark)
        return make

    return enter


def stored_forms(name: str) -> list[Any]:
    """The classes that a pickled class of this name may be."""
    return [entry.make for entry in LAYERS.values() if name in entry.stored]


def row_makers() -> dict[str, Any]:
    return {name: entry.make for entry in LAYERS.values() for name in entry.rows}


def stock_names() -> set[str]:
    return {name for entry in LAYERS.values() if entry.stock for name in (*entry.stored, *entry.rows)}


def is_stock(kind: type) -> bool:
    return any(entry.make is kind and entry.stock for entry in LAYERS.values())
