"""Reading users' files, with errors that say what to do."""

from pathlib import Path
from typing import Any

from edgeattn.core.errors import EdgeAttnError


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise EdgeAttnError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error


def read_lines(path: Path) -> list[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    try:
        text = read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise EdgeAttnError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    return [(number, line.strip()) for number, line in enumerate(text.splitlines(), 1) if line.strip()]


def read_yaml(path: Path) -> Any:
    """Every scalar stays text, so that classes named "no", "null" or "007" survive."""
    import yaml

    try:
        return yaml.load(read_bytes(path).expandtabs(), yaml.BaseLoader)
    except (yaml.YAMLError, ValueError, OverflowError, RecursionError) as error:
        raise EdgeAttnError(
            f"{path} is not valid YAML: {error}\nMend it, write Windows paths without quotes, and save it as UTF-8."
        ) from error
