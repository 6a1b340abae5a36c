"""Finding a checkpoint's classes in a fork, wherever they now are."""

from __future__ import annotations

import ast
import importlib
import os
import re
import sys
import types
from functools import cached_property
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from .layers import Refusal, reason

_WHOLE = "_fork"
"""The name under which the whole folder is a package, for files whose relative imports reach that far."""


def _mount(name: str, folder: Path, run_init: bool = True) -> None:
    """Make `folder` the package `name`, whatever else on the path is called so."""
    init = folder / "__init__.py"
    spec = spec_from_file_location(name, init) if run_init and init.is_file() else None
    spec = spec or ModuleSpec(name, None, is_package=True)
    spec.submodule_search_locations = [str(folder)]
    module = sys.modules[name] = module_from_spec(spec)
    if init.is_file() and run_init and spec.loader:
        spec.loader.exec_module(module)


def _definitions(path: Path) -> types.ModuleType:
    """A training script's imports, classes, functions and constants, without the training."""
    tree = ast.parse(path.read_bytes(), str(path))
    defines = (ast.Import, ast.ImportFrom, ast.ClassDef, ast.FunctionDef)
    tree.body = [
        node
        for node in tree.body
        if isinstance(node, defines) or not any(isinstance(part, ast.Call) for part in ast.walk(node))
    ]
    module = sys.modules[f"{_WHOLE}_{path.stem}"] = types.ModuleType(f"{_WHOLE}_{path.stem}")
    module.__file__ = str(path)
    exec(compile(tree, str(path), "exec"), vars(module))
    return module


class Fork:
    """The code in `folder`, and behind it whatever is installed."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self.notes: list[str] = []
        self._roots = [folder] if folder else []
        self._builder: types.ModuleType | None = None
        """The file of the model's own class, which names every layer that the fork can build."""
        if folder:
            # A package's own files, such as `types.py`, must not hide others of their name.
            sys.path.insert(len(sys.path) if (folder / "__init__.py").is_file() else 0, str(folder))
            _mount(_WHOLE, folder, run_init=False)

    @cached_property
    def files(self) -> list[Path]:
        """Shallowest first, without hidden folders and environments."""
        found = []
        for parent, folders, names in os.walk(self.folder) if self.folder else ():
            folders[:] = [name for name in folders if name[0] != "." and name not in ("site-packages", "node_modules")]
            found += [Path(parent, name) for name in names if name.endswith(".py")]
        return sorted(found, key=lambda path: (len(path.parts), path))

    def holds(self, kind: Any) -> bool:
        file = getattr(sys.modules.get(getattr(kind, "__module__", "")), "__file__", None)
        return bool(file) and self.folder in Path(str(file)).parents

    def _import(self, module: str) -> types.ModuleType:
        """`module` from the fork, which may be its package, the folder above that, or one further up still."""
        top, *rest = module.split(".")
        if self.folder and rest and top not in sys.modules:
            path = Path(*rest).with_suffix(".py")
            packages = (file.parents[len(rest) - 1] for file in self.files if file.match(str(Path(top, path))))
            places = (place for place in (self.folder / top, self.folder) if (place / path).is_file())
            package = next(places, None) or next(packages, None)
            if package and package != self.folder:
                self._roots.insert(0, package.parent)
                sys.path.insert(0, str(package.parent))
            try:
                if package:
                    _mount(top, package)
            except ImportError as error:  # It also brings in trainers and trackers, which the layers do not need.
                self.notes.append(f"Importing all of {top} stopped at {reason(error)}. Its layers were imported alone.")
        return importlib.import_module(module)

    def _import_file(self, path: Path) -> types.ModuleType:
        for module in list(sys.modules.values()):
            if getattr(module, "__dict__", {}).get("__file__") == str(path):
                return module
        root = next(root for root in self._roots if root in path.parents)
        if path.parent == root:
            return _definitions(path)
        try:
            return importlib.import_module(".".join(path.relative_to(root).with_suffix("").parts))
        except ImportError:
            return importlib.import_module(".".join([_WHOLE, *path.relative_to(self._roots[-1]).with_suffix("").parts]))

    def defining(self, name: str) -> list[Path]:
        pattern = re.compile(rb"^\s*(class|def) +" + re.escape(name.encode()) + rb"\s*[(:]", re.MULTILINE)
        return [path for path in self.files if path.is_file() and pattern.search(path.read_bytes())]

    def find(self, module: str, name: str) -> Any:
        """What a pickle calls `module.name`. Raises whatever stopped its import, if it is nowhere else."""
        try:
            found = self._get(self._import(module), name)
        except (ImportError, AttributeError) as error:
            absent = isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}.")
            if not (absent or module in sys.modules or "relative import" in str(error)):
                raise
            found = self._moved(module, name)
            if found is None:
                raise
        if self._builder is None and isinstance(found, type) and self.holds(found):
            self._builder = sys.modules[found.__module__]
        return found

    @staticmethod
    def _get(holder: Any, name: str) -> Any:
        for part in name.split("."):
            holder = getattr(holder, part)
        return holder

    def _moved(self, module: str, name: str) -> Any:
        outer = name.partition(".")[0]
        files = self.defining(outer)
        if not files:  # A library has moved it, or the fork now takes it from one.
            top = module.partition(".")[0]
            near = [one for key, one in list(sys.modules.items()) if key.partition(".")[0] == top and key != "__main__"]
            found = {id(vars(one)[name]): vars(one)[name] for one in near if name in getattr(one, "__dict__", ())}
            return found.popitem()[1] if len(found) == 1 else None
        if len({_source(path, outer) for path in files}) > 1:
            built = getattr(self._builder, outer, None)
            namesakes = [path for path in files if path.stem == module.rpartition(".")[2]]
            if len(namesakes) != 1 and self.holds(built):
                return self._get(self._builder, name)
            if len(namesakes) != 1:
                raise Refusal(
                    f"The checkpoint's {module}.{name} has moved, and these files define it in different ways: "
                    f"{', '.join(map(str, files))}. Give --fork the code as it was in training."
                )
            files = namesakes
        return self._get(self._import_file(files[0]), name)


def _source(path: Path, name: str) -> str:
    try:
        tree = ast.parse(path.read_bytes())
    except SyntaxError:
        return str(path)
    kinds = (ast.ClassDef, ast.FunctionDef)
    return "".join(ast.dump(node) for node in ast.walk(tree) if isinstance(node, kinds) and node.name == name)
