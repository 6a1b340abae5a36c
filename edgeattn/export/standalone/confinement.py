"""Keeping a fork's code offline, on the CPU and out of its own folder.

This stops what training code does by habit: downloads, telemetry, `pip install`, caches. It is no sandbox.
"""

from __future__ import annotations

import errno
import os
import re
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

_LOOK_UPS = ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr")
_FETCHES = re.compile(r"(?<![\w/.-])(install|download|fetch|clone|pull)(?![\w/.-])|\b(curl|wget|gsutil)(?![\w/-])")
_CHANGED_PATHS = {"os.mkdir": 1, "os.remove": 1, "os.rmdir": 1, "os.rename": 2, "os.symlink": 2, "shutil.rmtree": 1}
"""How many of each event's arguments are paths."""


def confine(fork: Path | None, scratch: Path) -> None:
    def check(event: str, args: Any) -> None:
        sends = event in ("socket.connect", "socket.sendto") and args[0].family in (socket.AF_INET, socket.AF_INET6)
        if sends or event in _LOOK_UPS:
            raise OSError(errno.ENETUNREACH, "edgeattn runs a fork's code offline")
        if event in ("subprocess.Popen", "os.system") and _FETCHES.search(str(args[:2])):
            raise PermissionError(errno.EPERM, "edgeattn lets a fork's code install and download nothing")
        count = bool(args[2] & (os.O_WRONLY | os.O_RDWR)) if event == "open" else _CHANGED_PATHS.get(event, 0)
        for path in (Path(os.fsdecode(one)).resolve() for one in args[:count] if not isinstance(one, int)):
            if fork in path.parents and scratch not in (path, *path.parents):
                raise PermissionError(
                    errno.EACCES, "edgeattn lets a fork's code write nothing into the fork", str(path)
                )

    sys.addaudithook(check)
    _stay_on_cpu()
    _do_without_fonts()


def _stay_on_cpu() -> None:
    """Layers that were only ever run on a GPU often move their constants there by name."""
    to = torch.Tensor.to

    def to_cpu(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        return to(tensor, *map(_on_cpu, args), **{key: _on_cpu(value) for key, value in kwargs.items()})

    for owner, name, stand_in in (
        (torch.Tensor, "to", to_cpu),
        (torch.Tensor, "cuda", lambda tensor, *_, **__: tensor),
        (torch.cuda, "FloatTensor", torch.FloatTensor),
    ):
        setattr(owner, name, stand_in)


def _on_cpu(value: Any) -> Any:
    return "cpu" if isinstance(value, (str, torch.device)) and str(value).startswith("cuda") else value


def _do_without_fonts() -> None:
    """YOLOv5 6.0 downloads a font when it is imported, unless one opens."""
    with suppress(ImportError):
        from PIL import ImageFont

        ImageFont.truetype = lambda *_, **__: None  # type: ignore
