"""What inspection finds, in one form for every kind of file."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from edgeattn.core.description.metadata import ModelInfo
from edgeattn.core.wording import few


@dataclass
class Layer:
    name: str
    kind: str = ""
    attention: str = ""
    reads: str = ""
    output: str = ""
    parameters: int | None = None
    flops: int | None = None
    """Twice the multiply-adds of convolutions and matrix products, for one image."""
    precision: str = ""


@dataclass
class Summary:
    facts: dict[str, str]
    layers: list[Layer] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def parameters(self) -> int:
        return sum(layer.parameters or 0 for layer in self.layers)

    @property
    def flops(self) -> int:
        return sum(layer.flops or 0 for layer in self.layers)


def classes_fact(names: Sequence[str]) -> str:
    return f"{len(names)}: {few(names, 10)}"


def attention_fact(blocks: dict[str, str]) -> str:
    return ", ".join(f"{kind} ({path})" for path, kind in blocks.items())


def attention_in(layer: str, blocks: dict[str, str]) -> str:
    """The classes of the attention blocks at or inside a numbered layer such as "model.10"."""
    return ", ".join(dict.fromkeys(kind for path, kind in blocks.items() if f"{path}.".startswith(f"{layer}.")))


def layer_of(name: str) -> str | None:
    """The numbered layer that an ONNX node or an engine's layer was made from."""
    match = re.search(r"/(model\.\d+)/", name)
    return match[1] if match else None


def tally(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.most_common())


def info_facts(info: ModelInfo) -> dict[str, str]:
    height, width = info.size_hw
    return {
        "Classes": classes_fact(info.names),
        "Input": f"{height}x{width}, batch {info.batch}, {info.input_layout}",
        "Output": info.output_layout,
        "Precision": info.precision,
        "Attention": attention_fact(info.attention),
        "Licence": info.license,
        "Source": ", ".join(f"{key} {value}" for key, value in info.provenance.items()),
        "Built": ", ".join(f"{key} {value}" for key, value in info.built.items() if value not in (None, "")),
    }
