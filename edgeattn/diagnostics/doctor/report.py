"""The doctor's findings as a file that is safe to publish."""

import json
import os
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

from edgeattn.core.redact import redact
from edgeattn.diagnostics.doctor.finding import Finding

FORMAT = 1
_PACKAGES = re.compile(r"(?i)av$|cuda|numpy|onnx|opencv|pillow|protobuf|tensorrt|torch$")
_SYSTEM = r"/(?:dev|etc|lib|proc|sys|usr)(?:/|$)"
# A folder's name may hold spaces, but does not end in one: there the next path begins.
_FOLDERS = re.compile(rf"""(?<![\w.:/*])(?!{_SYSTEM})(?:[A-Za-z]:)?[/\\](?:(?:(?!: )[^/\\\n])*[^/\\\s'"(=][/\\])+""")


def to_json(findings: Sequence[Finding], private: Iterable[Path]) -> str:
    """No folder is named but the system's. `private` are folders whose own names must go too."""
    folders = {str(each) for each in (*private, os.path.expanduser("~"), Path.cwd(), sys.prefix)}  # noqa: PTH111
    named = sorted((each for each in folders if len(each) > 1 and not re.match(_SYSTEM, each)), key=len, reverse=True)

    def public(value: Any) -> Any:
        if isinstance(value, dict):
            return {public(key): public(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(public, value))
        if not isinstance(value, str | Path):
            return value
        text = re.sub(r"\w+://\S+", lambda url: redact(url[0]), str(value))
        for folder in named:
            text = re.sub(rf"{re.escape(folder)}(?![\w-])", "/some/folder", text)
        return _FOLDERS.sub(".../", text)

    content = {
        "format": FORMAT,
        "passed": all(finding.status != "problem" for finding in findings),
        "findings": [asdict(finding) for finding in findings],
        "packages": _packages(),
    }
    return json.dumps(public(content), indent=2) + "\n"


def _packages() -> dict[str, str]:
    """The versions in use of the libraries that matter here. Other packages' names could tell of private work."""
    found = [(each.metadata["Name"] or "", each.version) for each in metadata.distributions()]
    return dict(sorted({name: version for name, version in reversed(found) if _PACKAGES.match(name)}.items()))
