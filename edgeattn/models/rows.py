"""Building a new model from rows of [from, repeats, module, arguments]."""

import ast
import inspect
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from edgeattn.core.description.metadata import UNPARSABLE
from edgeattn.core.errors import EdgeAttnError
from edgeattn.core.memory import check_memory
from edgeattn.models.attention import DCA, MHSA, REGISTRY
from edgeattn.models.blocks.conv import BATCH_NORM, Conv
from edgeattn.models.config import Config, channels_of, rows_of
from edgeattn.models.head import AnchorDetect
from edgeattn.models.head.base import check_head
from edgeattn.models.head.new import is_head, new_head
from edgeattn.models.limits import MAX_CLASSES, MAX_REPEATS, MAX_ROWS, MAX_WIDTH, WeightBudget, check_sizes
from edgeattn.models.network import PROBE_SIZE, YOLO, Assembly
from edgeattn.models.registry import row_makers, stock_names
from edgeattn.models.tree import torch_class
from edgeattn.models.user_layers import UserLayers

_INPUT_WIDTHS = ("c1", "c", "ch", "channel", "channels", "dim", "inp", "in_channels", "in_planes", "in_dim")
_OUTPUT_WIDTHS = ("c2", "width", "oup", "out_channels")


def build_model(
    config: Config, users: UserLayers, forms: Mapping[str, str] | None = None, class_width: int | None = None
) -> YOLO:
    """A new model from an expanded config. `forms` says which module is meant by a name that has several."""
    rows, classes = rows_of(config), config["nc"]
    if type(classes) is not int or not 1 <= classes <= MAX_CLASSES:
        raise EdgeAttnError(f"The class count is {classes!r}. It must be a whole number from 1 to {MAX_CLASSES:,}.")
    if len(rows) > MAX_ROWS:
        raise EdgeAttnError(f"The config has {len(rows):,} layers, and can have {MAX_ROWS}. Use fewer, with repeats.")
    for index, row in enumerate(rows):
        if len(row) != 4 or type(row[1]) is not int or row[1] < 1 or not isinstance(row[2], str):
            raise EdgeAttnError(f"Layer {index} is {row}. Write it as [from, repeats, module, arguments].")
    check_head(rows[-1][2] if rows else "", "The config")
    kinds = _find_classes({row[2] for row in rows}, users, forms or {})
    assembly = Assembly(640 if users else PROBE_SIZE, channels_of(config))
    maker, budget = _Maker(config, assembly), WeightBudget()
    for index, (source, repeats, name, arguments) in enumerate(rows):
        widths = [x.shape[1] for x in assembly.inputs(source)]
        try:
            with budget:
                if is_head(kinds[name]):
                    layer: nn.Module = new_head(kinds[name], config, widths, class_width, maker.scaled)
                else:
                    layer = maker.make(kinds[name], widths, repeats, arguments)
            check_sizes(layer)
        except Exception as error:  # Users' layers can raise anything.
            check_memory(error, f"building layer {index} ({name})")
            raise EdgeAttnError(f"Layer {index} ({name} {arguments}) cannot be built: {error}") from error
        _apply_defaults(layer, config.get("activation"))
        assembly.add(layer, source)
    model = assembly.finish(config)
    if isinstance(model.head, AnchorDetect):
        model.head.anchors /= torch.tensor(model.strides)[:, None, None]
    else:
        model.head.reset_classes(classes, model.strides)
    return model.eval()


def _find_classes(names: set[str], users: UserLayers, forms: Mapping[str, str]) -> dict[str, Any]:
    makers, stock, kinds = row_makers(), stock_names() & set(row_makers()), dict[str, Any]()
    for name in sorted(names):
        supplied = users.find(name, name in stock)
        built_in = torch_class(name[3:]) if name.startswith("nn.") else makers.get(forms.get(name, name))
        kinds[name] = supplied.kind if supplied else built_in
    if "EMA" in kinds and not kinds["EMA"]:
        raise EdgeAttnError(
            "Two different modules are called EMA. In the config, write EfficientMultiheadAttention (the YOLOv10 "
            "recipe's) or MultiScaleAttention (Ouyang et al., with conv1x1, conv3x3 and gn)."
        )
    if unknown := sorted(name for name, kind in kinds.items() if not kind):
        raise EdgeAttnError(
            f"The config names unknown layers: {', '.join(unknown)}. Supply their classes with --layers FILE.py, or "
            f"use nn.<PyTorch layer> or one of: {', '.join(sorted(makers))}. A checkpoint that a fork trained needs no "
            "config: give --fork DIR in place of --model."
        )
    return kinds


class _Maker:
    def __init__(self, config: Config, assembly: Assembly) -> None:
        self.scale, self.assembly = config["scale"], assembly
        self.depth, self.width, self.largest = config["scales"][self.scale]

    def scaled(self, width: int) -> int:
        return math.ceil(min(width, self.largest) * self.width / 8) * 8

    def make(self, kind: Any, widths: list[int], repeats: int, arguments: Any) -> nn.Module:
        values = [_literal(value) for value in (arguments if isinstance(arguments, list) else [arguments or {}])]
        named = dict(values.pop()) if values and isinstance(values[-1], dict) else {}
        repeats = max(round(repeats * self.depth), 1) if repeats > 1 else 1
        if repeats > MAX_REPEATS:
            raise EdgeAttnError(f"it is repeated {repeats} times, and can be at most {MAX_REPEATS}.")
        takes = [one for one in inspect.signature(kind).parameters.values() if one.kind is one.POSITIONAL_OR_KEYWORD]
        names, channels = [parameter.name for parameter in takes], widths[0]
        leading: list[int] = []
        if kind is nn.BatchNorm2d and not values and not named:
            leading = [channels]
        elif not takes or (kind.__module__.startswith("torch.") and not _leaves_input_out(kind, values, channels)):
            pass
        elif names[1:] and names[1] in _OUTPUT_WIDTHS and (takes[1].default is takes[1].empty or values):
            if values[:2] == [channels, channels]:  # Both widths were written out by hand.
                values[:2] = [None]
            width = named.pop(names[1], None) or (values.pop(0) if values else None)
            leading = [channels, self.scaled(width) if width else channels]
            if leading[1] > MAX_WIDTH:
                raise EdgeAttnError(f"it is {leading[1]:,} channels wide, and can be at most {MAX_WIDTH:,}.")
            if names[2:] and names[2] in ("n", "repeats"):
                leading, repeats = [*leading, named.pop(names[2], repeats)], 1
        elif names[0] in _INPUT_WIDTHS or takes[0].default is takes[0].empty:
            leading, values = [channels], self._without_widths(values, channels, kind in REGISTRY.values())
        if kind is DCA and repeats > 1:
            raise EdgeAttnError("DCA cannot be repeated in one row. Give each block a row of its own.")
        if kind is DCA and self.assembly.flow.carried:
            named["previous"] = self.assembly.flow.carried[0].shape[1]
        if kind is MHSA and widths[1:]:
            named["context"] = widths[1]
        if hasattr(kind, "at_scale"):
            values = kind.at_scale(self.scale, values)
        if hasattr(kind, "name_arguments"):
            values, named = [], {**kind.name_arguments(values), **named}
        layers = [kind(*leading, *values, **named) for _ in range(repeats)]
        return nn.Sequential(*layers) if repeats > 1 else layers[0]

    def _without_widths(self, values: list[Any], channels: int, strict: bool) -> list[Any]:
        """Forks' parsers differ: some prepend the width, some scale one from the row, some want it written out."""
        for _ in range(2):
            if not values or type(values[0]) is not int or values[0] < 16:
                break
            if channels in (values[0], self.scaled(values[0])):
                values = values[1:]
            elif strict and values[0] > 64:
                raise EdgeAttnError(
                    f"{values[0]} looks like a width, but the input has {channels} channels at this scale. Leave the "
                    "width out, or name the argument, as in [{reduction: 128}]."
                )
        return values


def _leaves_input_out(kind: Any, values: list[Any], channels: int) -> bool:
    """PyTorch's layers take their own arguments, but for this one YOLO writes [width, kernel, stride, padding]."""
    both_widths = len(values) > 2 and values[0] == channels and values[1] >= 8
    return kind is nn.ConvTranspose2d and bool(values) and not both_widths


def _literal(value: Any) -> Any:
    """YOLO configs write None, and sometimes tuples, as text."""
    if isinstance(value, str):
        with suppress(*UNPARSABLE):
            return ast.literal_eval(value)
    return value


def _apply_defaults(layer: nn.Module, activation: str | None) -> None:
    for module in list(layer.modules()):
        if isinstance(module, nn.BatchNorm2d):
            vars(module).update(BATCH_NORM)
        elif activation and isinstance(module, Conv) and isinstance(module.act, nn.SiLU):
            module.act = _activation(activation)


def _activation(text: str) -> nn.Module:
    """Read `nn.LeakyReLU(0.1)` or `ReLU` without evaluating it."""
    try:
        call: Any = ast.parse(text if "(" in text else f"{text}()", mode="eval").body
        kind: Any = torch_class(ast.unparse(call.func).removeprefix("torch.").removeprefix("nn."))
        return kind(*map(ast.literal_eval, call.args), **{k.arg: ast.literal_eval(k.value) for k in call.keywords})
    except (*UNPARSABLE, AttributeError) as error:
        raise EdgeAttnError(f"The activation {text!r} is unknown. Write one of PyTorch's, as nn.ReLU().") from error
