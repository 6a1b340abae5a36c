"""Keeping cameras running when the disk fills. Nothing is deleted: an output pauses until there is room."""

import errno
import logging
import math
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from time import perf_counter
from typing import Protocol

from edgeattn.core.errors import EdgeAttnError
from edgeattn.media.records import Result

log = logging.getLogger("edgeattn")
RESERVE_BYTES, RESERVE_SHARE = 256 << 20, 1 / 20
"""Pictures and labels leave the smaller of these free, so that they can be closed and the log can go on."""
LOG_RESERVE = 1 / 16
"""The part of the reserve that even the log leaves, so that the service can start again."""
CHECK_SECONDS, RETRY_SECONDS = 0.5, 5.0
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Writer(Protocol):
    def write(self, result: Result) -> None: ...
    def close(self) -> None: ...


class Pausing:
    """Closes its writer when room runs out, and makes another when there is some again, if it `resumes`.

    A recording can be run again, and must lose no frame. So once one is among the sources, a full disk is an error.
    """

    def __init__(
        self, option: str, place: Path, make: Callable[[], Writer], reserve: float = 1.0, resumes: bool = True
    ) -> None:
        self.option, self.place = option, place
        self.paused = False
        self.unwritten = 0
        """How many frames were left out. A sudden failure also costs the few that were on their way to the disk."""
        self._make, self._reserve, self._resumes = make, reserve, resumes
        self._writer: Writer | None = make()
        self._due, self._strict = 0.0, False

    def free_bytes(self) -> int:
        return self._usage()[2]

    def _usage(self) -> tuple[int, int, int]:
        place = self.place.absolute()
        return shutil.disk_usage(next(path for path in (place, *place.parents) if path.exists()))

    def write(self, result: Result) -> None:
        self._strict |= result.age is None
        if self._strict and not self._writer:
            raise EdgeAttnError(f"Cannot write {self.place}: the disk is full. Free some space.")
        if not self._strict and perf_counter() >= self._due:
            self._look()
        if self._writer:
            try:
                self._writer.write(result)
                return
            except EdgeAttnError as error:
                if not self._is_lack_of_room(error):
                    raise
                self._pause(str(getattr(error.__cause__, "strerror", "")))
        self.unwritten += 1

    def _look(self) -> None:
        self._due = perf_counter() + (CHECK_SECONDS if self._writer else RETRY_SECONDS)
        total, _, free = self._usage()
        reserve = self._reserve * min(RESERVE_BYTES, RESERVE_SHARE * total)
        if self._writer and free < reserve:
            self._pause(f"Only {free / 2**20:.1f} MiB is free")
        elif not self._writer and free >= 2 * reserve:
            log.warning("Writing to %s again.", self.place)
            self._writer, self.paused = self._make(), False

    def _pause(self, why: str) -> None:
        until = "until there is room" if self._resumes else "any more"
        log.warning("%s, so nothing is written to %s %s. Detection goes on.", why, self.place, until)
        writer, self._writer, self.paused = self._writer, None, True
        self._due = perf_counter() + RETRY_SECONDS if self._resumes else math.inf
        assert writer
        with suppress(EdgeAttnError):
            writer.close()

    def _is_lack_of_room(self, error: EdgeAttnError) -> bool:
        return not self._strict and getattr(error.__cause__, "errno", None) in _NO_ROOM

    def close(self) -> None:
        if self._writer:
            self._writer.close()
