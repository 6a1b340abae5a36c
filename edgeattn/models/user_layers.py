"""Layer classes from users' own Python files. These files are code, and are run."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from torch import nn

from edgeattn.core.errors import EdgeAttnError
from edgeattn.core.memory import check_memory
from edgeattn.core.wording import few
from edgeattn.models.base import is_ours

_PREFIX = "edgeattn_layers_"


@dataclass
class Supplied:
    name: str
    kind: type[nn.Module]
    file: Path


class UserLayers:
    """The classes that the files define, and those they import from beside them or under a new name."""

    def __init__(self, files: Iterable[str | Path] = ()) -> None:
        self._files = list(dict.fromkeys(map(Path, files)))
        self._classes = [
            Supplied(name, value, path)
            for path in self._files
            for name, value in vars(_run(path)).items()
            if isinstance(value, type) and issubclass(value, nn.Module)
            if value.__module__.startswith(_PREFIX) or name != value.__name__ or self._is_unlisted(value)
        ]
        self._used: list[Supplied] = []

    def _is_unlisted(self, kind: type) -> bool:
        module = kind.__module__
        return not module.startswith(("torch.", "edgeattn.")) and all(module != path.stem for path in self._files)

    def __bool__(self) -> bool:
        return bool(self._classes)

    def find(self, name: str, stock: bool) -> Supplied | None:
        """The class for the layers of this name. A `stock` layer is never replaced: its namesake may be a helper."""
        found = list({one.kind: one for one in self._classes if one.name == name}.values())
        if found and stock:
            raise EdgeAttnError(
                f"{found[0].file} has a class {name}, which is also a stock layer of this model. If it is a helper, "
                f"rename it. If it is your own version, rename it in the config too; or, for a checkpoint that a fork "
                "trained, give --fork DIR in place of --layers."
            )
        if found[1:]:
            raise EdgeAttnError(f"{found[0].file} and {found[1].file} both have a class {name}. Rename one of them.")
        self._used += [one for one in found if one not in self._used]
        return found[0] if found else None

    def review(self, model: nn.Module, saved: bool) -> list[str]:
        """Refuse a file that had no effect, and note the classes that had none.

        A model that edgeattn `saved` has our blocks under their own names, so a file's other names for them count.
        """
        kinds = {kind for kind in map(type, model.modules()) if saved or not is_ours(kind)}
        notes = []
        for path in self._files:
            own = [one for one in self._classes if one.file == path]
            unused = [one.name for one in own if one not in self._used and one.kind not in kinds]
            if len(unused) == len(own):
                raise EdgeAttnError(
                    f"The model uses no class of {path}, which has {few(unused) or 'none'}. Check the names against "
                    "`edgeattn inspect`, or leave the file out."
                )
            notes += [f"No layer runs these classes of {path.name}: {few(unused, 12)}."] if unused else []
        return notes


def _run(path: Path) -> ModuleType:
    if not path.is_file():
        raise EdgeAttnError(f"There is no layer file {path}. Check the path.")
    module = ModuleType(_PREFIX + path.stem)
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    sys.path.append(str(path.parent))
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except ImportError as error:
        raise EdgeAttnError(
            f"{path} cannot be run: {error}. Install what it imports, or copy the classes it needs into it; "
            "Conv, Bottleneck, C2f and the like can come from edgeattn.models.blocks. To deploy a checkpoint that a "
            "fork trained, give --fork DIR in place of --layers."
        ) from error
    except Exception as error:  # It can raise anything.
        check_memory(error, f"running {path}")
        raise EdgeAttnError(f"{path} cannot be run: {type(error).__name__}: {error}. Mend the file.") from error
    finally:
        sys.path.remove(str(path.parent))
    return module
