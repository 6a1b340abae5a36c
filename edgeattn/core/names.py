"""Class names, from a list, a map or a file."""

import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from edgeattn.core.errors import EdgeAttnError
from edgeattn.core.reading import read_lines, read_yaml


def tidy(name: object) -> str:
    """One spelling for names that look the same."""
    return unicodedata.normalize("NFC", str(name)).strip()


def in_order(names: Mapping[Any, Any]) -> list[Any]:
    """The values of a map from 0, 1, ... Raises ValueError if it skips a number."""
    by_index = {str(index): name for index, name in names.items()}
    try:
        return [by_index[str(index)] for index in range(len(names))]
    except KeyError as error:
        raise ValueError(f"the class names skip number {error.args[0]}") from None


def read_names(names: Any) -> list[str]:
    """`names` is a list, a map from 0, 1, ..., a text file with a name a line, or a YAML or JSON file with `names`."""
    if not isinstance(names, str | Path):
        return listed_names(names, "The names given")
    path = Path(names)
    if path.suffix.lower() not in (".yaml", ".yml", ".json"):
        return listed_names([line for _, line in read_lines(path)], path)
    content = read_yaml(path)
    return listed_names(content.get("names", content) if isinstance(content, dict) else content, path)


def listed_names(names: Any, source: object) -> list[str]:
    """`names` is a list or a map from 0, 1, ..., and errors say that it came from `source`."""
    try:
        names = in_order(names) if isinstance(names, Mapping) else names
    except ValueError as error:
        raise EdgeAttnError(f"{source}: {error}. Number them from 0 with no gaps.") from error
    if not isinstance(names, list | tuple) or not names or any(isinstance(name, list | dict) for name in names):
        raise EdgeAttnError(
            f"{source}: there are no class names. Give a name on each line of a text file, or in a data.yaml a list "
            "such as `names: [cat, dog]`."
        )
    return [str(name) for name in names]
