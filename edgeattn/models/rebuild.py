"""Turning stored module trees into layers, by recognising each class from its name and structure."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from edgeattn.core.errors import EdgeAttnError
from edgeattn.core.memory import check_memory
from edgeattn.core.wording import few
from edgeattn.models.base import AttentionBlock, Block, is_ours
from edgeattn.models.blocks import Focus
from edgeattn.models.config import channels_of
from edgeattn.models.network import PROBE_SIZE, YOLO, Assembly, Source
from edgeattn.models.registry import LAYERS, stock_names, stored_forms
from edgeattn.models.tree import ACTIVATIONS, OURS, TORCH, USERS, Node, torch_arguments, torch_class
from edgeattn.models.user_layers import Supplied, UserLayers

_NO_EFFECT = ("Identity", "Dropout", "Dropout2d", "DropPath")
_LIBRARY = re.compile(r"nn\.modules(\.(conv|block|head))?$|(^|\.)models\.(common|experimental|yolo)$")
"""Where Ultralytics and the YOLOv5 repository keep their own layers."""
_SAVED_REMEDY = "Give the Python files that it was trained with, each as --layers FILE.py."
_FORK_REMEDY = (
    "A checkpoint holds no code, so give the folder of the code that trained it as --fork DIR. For layers of "
    "Ultralytics' own, install it and give --fork ultralytics. To train the model with edgeattn, give a Python file "
    "with those classes as --layers FILE.py."
)


def rebuild(
    layers: Sequence[Node], sources: Sequence[Source], config: dict[str, Any], users: UserLayers, imgsz: int | None
) -> tuple[YOLO, list[str]]:
    """The model, and a note on the arithmetic taken for each class that stock YOLOv10 lacks."""
    builder = _Builder(users)
    modules = [builder.build(layer, f"model.{index}", "") for index, layer in enumerate(layers)]
    if builder.unknown:
        raise EdgeAttnError(
            "The checkpoint has layers whose arithmetic edgeattn does not know:\n"
            + "".join(f"  {what}, at {few(paths)}\n" for what, paths in builder.unknown.items())
            + (_SAVED_REMEDY if any(layer.origin == OURS for layer in layers) else _FORK_REMEDY)
        )
    # A user's layer may work at one map size only.
    assembly = Assembly(-(-(imgsz or 640) // 32) * 32 if users else PROBE_SIZE, _input_channels(modules[0], config))
    for module, source in zip(modules, sources, strict=True):
        assembly.add(module, source)
    model = assembly.finish(config)
    _check_head(model, layers[-1])
    return model, [f"{what} ({few(paths)})" for what, paths in builder.assumed.items()]


def _input_channels(stem: nn.Module, config: dict[str, Any]) -> Any:
    """The first convolution is the better witness: a config that was trained again keeps its old count."""
    first = next((one for one in stem.modules() if isinstance(one, nn.Conv2d)), None)
    if first is None or not (first is stem or is_ours(type(stem))):
        return channels_of(config)
    return first.in_channels // (4 if isinstance(stem, Focus) else 1)


def _check_head(model: YOLO, stored: Node) -> None:
    """A head that kept its name and parts may still record that it is decoded in another way."""
    strides = stored.buffers["stride"].tolist() if "stride" in stored.buffers else None
    if (classes := stored.settings.get("nc", model.classes)) != model.classes:
        fault = f"has outputs for {model.classes} classes and records {classes}, so some columns mean something else"
    elif strides and any(strides) and strides != list(model.strides):
        fault = f"records strides {strides}, and its maps have {list(model.strides)}"
    else:
        return
    raise EdgeAttnError(f"The checkpoint's head {fault}. Give the folder of the code that trained it as --fork DIR.")


class _Builder:
    def __init__(self, users: UserLayers) -> None:
        self.users = users
        self.unknown: dict[str, list[str]] = defaultdict(list)
        self.assumed: dict[str, list[str]] = defaultdict(list)

    def build(self, node: Node, path: str, parent: str) -> Any:
        """The module for `node`. What cannot be built is recorded, and the walk goes on to find the rest."""
        supplied = None if node.origin in (TORCH, OURS) else self.users.find(node.kind, _is_stock(node))
        try:
            kind = _recognise(node, parent, supplied)
        except ValueError as error:
            self.unknown[f"{node.kind}{error}"].append(path)
            for name, child in node.children.items():
                self.build(child, f"{path}.{name}", "")
            return None
        kept = [name for name in node.children if not is_ours(kind) or name in _own_parts(kind)]
        parent = parent if node.origin == TORCH else kind.__name__ if is_ours(kind) else ""
        children = {name: self.build(node.children[name], f"{path}.{name}", parent) for name in kept}
        if any(child is None for child in children.values()):
            return None
        try:
            module = (_torch_layer if node.origin == TORCH else _restore)(kind, node, children)
        except (ValueError, TypeError, RuntimeError, AssertionError, AttributeError, MemoryError) as error:
            check_memory(error, f"rebuilding {path}")
            self.unknown[f"{node.kind} ({' '.join(str(error).split())})"].append(path)
            return None
        if is_ours(kind):
            if node.origin != OURS and module.formula and not _is_stock(node):
                self.assumed[f"{node.kind} is taken to compute: {module.arithmetic()}"].append(path)
        elif supplied:
            self.assumed[f"{node.kind} runs the code in {supplied.file.name}"].append(path)
        return module


def _recognise(node: Node, parent: str, supplied: Supplied | None) -> Any:
    if supplied:
        forms: list[Any] = [supplied.kind]
    elif node.origin == TORCH:
        forms = [kind for kind in [torch_class(node.kind)] if kind]
    elif node.origin == OURS:
        forms = [LAYERS[node.kind].make] if node.kind in LAYERS else []
    elif node.origin == USERS:
        raise ValueError(" (which came from a layer file)")
    elif node.kind in _NO_EFFECT and not node.children and not node.tensors():
        return nn.Identity
    else:
        forms = stored_forms(node.kind)
    if not forms:
        raise ValueError(f" (from {node.origin})")
    fitting = [form for form in forms if not is_ours(form) or _fits(form, node, parent)]
    if len(fitting) != 1:
        held = [*node.children, *node.parameters, *node.buffers, *_switches(node)]
        raise ValueError(f" (a form with {few(held, 12) or 'no parts'}, which could compute several things)")
    return fitting[0]


def _own_parts(block: type[Block]) -> set[str]:
    return {part.partition(".")[0] for part in (*block.parts, *block.optional_parts)}


def _switches(node: Node) -> list[str]:
    return [name for name, value in node.settings.items() if value is True and name != "inplace"]


def _fits(block: type[Block], node: Node, parent: str) -> bool:
    own = _own_parts(block)
    others = [child for name, child in node.children.items() if name not in {*own, *block.training_parts}]
    return (
        all(node.has(part) for part in block.parts)
        and all(table in node.buffers for table in block.tables)
        and own.issuperset(node.parameters)
        and not any(other.tensors() for other in others)
        and block.implies({other.kind for other in others}.difference(_NO_EFFECT))
        and all(name in node.settings for name, default in block.settings.items() if default is ...)
        and (node.origin == OURS or block.only_inside in ("", parent))
        # A switch such as `residual=True`, or a stored table, belongs to a `forward` that is not ours.
        and not (issubclass(block, AttentionBlock) and (set(_switches(node)) - set(block.settings) or node.buffers))
    )


def _is_stock(node: Node) -> bool:
    return node.kind in stock_names() and bool(_LIBRARY.search(node.origin))


def _float32(tensor: Tensor) -> Tensor:
    return (tensor.float() if tensor.is_floating_point() else tensor).contiguous().clone()


def _torch_layer(kind: Any, node: Node, children: dict[str, nn.Module]) -> Any:
    if kind is nn.ParameterList or kind is nn.ParameterDict:
        values = {name: nn.Parameter(_float32(tensor)) for name, tensor in node.parameters.items()}
        return nn.ParameterDict(values) if kind is nn.ParameterDict else nn.ParameterList(values.values())
    shown = {"bias": node.has("bias") or node.has("in_proj_bias"), "add_bias_kv": node.has("bias_k")}
    module = kind(**node.settings, **{name: on for name, on in shown.items() if name in torch_arguments(node.kind)})
    if isinstance(module, nn.Sequential | nn.ModuleList | nn.ModuleDict):
        for name, child in children.items():
            module.add_module(name, child)
    else:
        module.load_state_dict(node.tensors())
    return module


def _restore(kind: Any, node: Node, children: dict[str, nn.Module]) -> Any:
    """Make the object as unpickling would, since its constructor's arguments were never stored."""
    module = kind.__new__(kind)
    nn.Module.__init__(module)
    ours, declared = is_ours(kind), kind.settings if issubclass(kind, Block) else {}
    vars(module).update({name: node.settings.get(name, default) for name, default in declared.items()})
    module._modules.update(children)
    module._parameters.update({name: nn.Parameter(_float32(tensor)) for name, tensor in node.parameters.items()})
    if isinstance(module, Block):
        module._buffers.update({name: _float32(node.buffers[name]) for name in module.tables})
        module.restored()
    if not ours:
        vars(module).update(node.settings)
        vars(module).update({name: getattr(F, one) for name, one in node.functions.items() if one in ACTIVATIONS})
        module._buffers.update({name: _float32(tensor) for name, tensor in node.buffers.items()})
    return module
