"""Showing results on screen. It uses Tk, since the OpenCV that we install has no windows."""

import time
from typing import Any, Protocol

import cv2

from edgeattn.core.errors import EdgeAttnError
from edgeattn.media.records import Result
from edgeattn.media.writers.pictures import annotated

_SCREEN_SHARE = 0.8


class Stoppable(Protocol):
    @property
    def stopped(self) -> bool: ...
    def stop(self) -> None: ...


class Windows:
    """A window for each source. An image stays until a key is pressed; q, Escape or closing one stops the stream."""

    def __init__(self, stream: Stoppable) -> None:
        try:
            import tkinter
        except ImportError as error:
            raise EdgeAttnError("--show needs Tk. Install it (sudo apt install python3-tk), or use --save.") from error
        try:
            self._root = tkinter.Tk()
        except tkinter.TclError as error:
            raise EdgeAttnError(f"--show needs a screen ({error}). Set DISPLAY, or use --save.") from error
        self._root.withdraw()
        self._root.bind_all("<Key>", self._on_key)
        self._tk, self._stream = tkinter, stream
        self._windows: dict[int, tuple[Any, Any]] = {}
        self._started: dict[int, float] = {}
        self._pressed = False

    def write(self, result: Result) -> None:
        picture = annotated(result)
        height, width = picture.shape[:2]
        scale = _SCREEN_SHARE * min(self._root.winfo_screenheight() / height, self._root.winfo_screenwidth() / width)
        if scale < 1:
            picture = cv2.resize(picture, (max(1, round(width * scale)), max(1, round(height * scale))))
        window, photo = self._windows.get(result.part) or self._open(result.part)
        window.title(ascii(result.source)[1:-1] if not result.source.isprintable() else result.source)
        content = cv2.imencode(".ppm", picture)[1].tobytes()
        photo.configure(data=content, format="ppm", height=picture.shape[0], width=picture.shape[1])
        self._pressed = False
        self._root.update()
        while not self._stream.stopped and self._holds(result):
            time.sleep(0.005)
            self._root.update()

    def _holds(self, result: Result) -> bool:
        """A video file plays no faster than it was recorded."""
        if result.seconds is None:
            return not self._pressed
        if result.age is not None:
            return False
        if result.index == 0:
            self._started[result.part] = time.monotonic() - result.seconds
        return time.monotonic() - self._started[result.part] < result.seconds

    def _open(self, part: int) -> tuple[Any, Any]:
        window = self._tk.Toplevel(self._root)
        window.protocol("WM_DELETE_WINDOW", self._stream.stop)
        photo = self._tk.PhotoImage(master=window)
        self._tk.Label(window, image=photo, borderwidth=0).pack()
        self._windows[part] = window, photo
        return window, photo

    def _on_key(self, event: Any) -> None:
        self._pressed = True
        if event.keysym in ("q", "Escape"):
            self._stream.stop()

    def close(self) -> None:
        self._windows.clear()
        self._root.destroy()
