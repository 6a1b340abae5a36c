"""Copying stored weights into a model whose layers may have been inserted, removed or replaced."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache

from torch import Tensor, nn

from edgeattn.core.wording import few
from edgeattn.models.attention import is_attention
from edgeattn.models.network import YOLO
from edgeattn.models.tree import Node

_NO_EFFECT_ON_OUTPUT = ("inplace", "momentum", "dropout", "batch_first")


@dataclass
class Fit:
    moved: dict[int, int] = field(default_factory=dict)
    """The model's number for each stored layer that was used."""
    untrained: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    """How the model computes differently from the stored one, with the same weights."""
    share: float = 0.0
    """The part of the stored tensors that found a place."""

    def renumbered(self, paths: list[str]) -> list[str]:
        """Where stored modules now are."""
        parts = [path.split(".") for path in paths]
        return [
            ".".join([*p[:1], *(str(self.moved.get(int(index), index)) for index in p[1:2]), *p[2:]]) for p in parts
        ]

    def notes(self) -> list[str]:
        shifts = [(old, new - old) for old, new in self.moved.items() if old != new]
        starts = [pair for at, pair in enumerate(shifts) if not at or pair[1] != shifts[at - 1][1]]
        lines = {
            "Stored layers were renumbered": [f"from {old} on by {shift:+}" for old, shift in starts],
            "The config differs from the trained model": self.changed,
            "Stored weights with no place in the config": self.unused,
            "Untrained, so train before deploying": self.untrained,
        }
        return [f"{title}: {few(items, 12)}." for title, items in lines.items() if items]


def by_layer(tensors: Mapping[str, Tensor]) -> dict[int, dict[str, Tensor]]:
    layers: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        _, index, rest = key.split(".", 2)
        if not rest.endswith(("num_batches_tracked", "anchor_grid")):
            layers[int(index)][rest] = tensor
    return dict(sorted(layers.items()))


def transfer(model: YOLO, tensors: Mapping[str, Tensor], source: YOLO | None = None) -> Fit:
    """Copy all that fits. `source` is the model that the tensors came from, where that is known."""
    stored, wanted = by_layer(tensors), by_layer(model.state_dict())
    fit = Fit(_align(stored, wanted))
    filled, used = set(), set()
    for old, new in fit.moved.items():
        keys = _fitting(stored[old], wanted[new])
        for key in keys:
            wanted[new][key].copy_(stored[old][key])
        used |= {f"model.{old}.{key}" for key in keys}
        changed = list(_differences(source.model[old], model.model[new])) if source and keys else []
        fit.changed += [f"model.{new}{difference}" for difference in changed[:1]]
        filled |= {f"model.{new}.{key}" for key in keys if not changed}
    every = [f"model.{index}.{key}" for index, layer in stored.items() for key in layer]
    fit.unused, fit.share = _outermost(every, used), len(used) / len(every)
    needed = [f"model.{i}.{key}" for i, layer in wanted.items() for key in layer if not key.startswith("dfl.")]
    fit.untrained = _outermost(needed, filled)
    # Layers without weights change the result too.
    added = _weightless(model)
    if source is None:
        fit.untrained += [path for path, layer in added.items() if is_attention(layer)]
        return fit
    fit.untrained += _surplus(added, _weightless(source))
    fit.unused += _surplus(_weightless(source), added)
    if [type(layer) for layer in source.model] == [type(layer) for layer in model.model]:
        fit.changed += _rewired(source, model)
        for path, layer in added.items():
            fit.changed += [f"{path}{line}" for line in _differences(source.get_submodule(path), layer)]
    return fit


def _weightless(model: YOLO) -> dict[str, nn.Module]:
    return {f"model.{index}": layer for index, layer in enumerate(model.model) if not layer.state_dict()}


def _surplus(layers: dict[str, nn.Module], others: dict[str, nn.Module]) -> list[str]:
    """The paths of the layers of any class that `others` has fewer of."""
    extra = Counter(map(type, layers.values())) - Counter(map(type, others.values()))
    return [path for path, layer in layers.items() if type(layer) in extra]


def _rewired(source: YOLO, model: YOLO) -> list[str]:
    def absolute(index: int, reads: int | list[int]) -> list[int]:
        return [one + index if one < 0 else one for one in (reads if isinstance(reads, list) else [reads])]

    return [
        f"model.{index} reads from {new}, not {old}"
        for index, (old, new) in enumerate(zip(source.sources, model.sources, strict=True))
        if absolute(index, old) != absolute(index, new)
    ]


def _fitting(stored: Mapping[str, Tensor], wanted: Mapping[str, Tensor]) -> list[str]:
    keys = [key for key in wanted if key in stored and stored[key].shape == wanted[key].shape]
    # A BatchNorm means nothing without the convolution before it.
    lost = {key.removesuffix("conv.weight") for key in wanted.keys() - keys if key.endswith("conv.weight")}
    return [key for key in keys if not any(key.startswith(f"{owner}bn.") for owner in lost)]


def _align(stored: dict[int, dict[str, Tensor]], wanted: dict[int, dict[str, Tensor]]) -> dict[int, int]:
    """The pairing of layers, kept in order, under which most tensors fit."""
    olds, news = list(stored), list(wanted)

    @cache
    def best(i: int, j: int) -> tuple[float, tuple[tuple[int, int], ...]]:
        if i == len(olds) or j == len(news):
            return 0, ()
        options = [best(i + 1, j), best(i, j + 1)]
        old, new = stored[olds[i]], wanted[news[j]]
        if count := len(_fitting(old, new)):
            score, pairs = best(i + 1, j + 1)
            bonus = (count == len(old) == len(new)) - abs(olds[i] - news[j]) / 1000
            options.append((score + count + bonus, ((olds[i], news[j]), *pairs)))
        return max(options)

    return dict(best(0, 0)[1])


def _differences(old: nn.Module, new: nn.Module) -> Iterator[str]:
    """Settings that shapes do not show: head counts, activations, shortcuts, strides."""
    before = dict(Node.of(old).walk(""))
    for path, node in Node.of(new).walk(""):
        was, where = before.get(path), f".{path}" if path else ""
        if not was or {k: t.shape for k, t in was.tensors().items()} != {k: t.shape for k, t in node.tensors().items()}:
            continue
        if was.kind != node.kind and not node.tensors():
            yield f"{where} is {node.kind}, not {was.kind}"
        for name, value in node.settings.items():
            if name == "eps" and name in was.settings:
                vars(new.get_submodule(path))["eps"] = was.settings["eps"]  # It belongs with the stored statistics.
            elif name not in _NO_EFFECT_ON_OUTPUT and was.settings.get(name, value) != value:
                yield f"{where}.{name} is {value}, not {was.settings[name]}"


def _outermost(keys: list[str], done: set[str]) -> list[str]:
    """The largest modules that hold some of `keys` and none that is `done`."""
    touched = {key.rsplit(".", cut)[0] for key in done for cut in range(key.count(".") + 1)} | {"model"}
    paths = (
        next(path for cut in range(key.count("."), -1, -1) if (path := key.rsplit(".", cut)[0]) not in touched)
        for key in keys
        if key not in done
    )
    return list(dict.fromkeys(paths))
