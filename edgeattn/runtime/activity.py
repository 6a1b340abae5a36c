"""What each source of a stream has given so far."""

from collections import Counter
from dataclasses import dataclass, field
from time import perf_counter

from edgeattn.media.records import Frame, Result


@dataclass
class Activity:
    name: str
    """A camera's address with its secrets hidden, or else the part's number."""
    watched: bool
    """Whether its results should keep coming. It is so for a camera or URL, until that proves to be a recording."""
    frames: int = 0
    dropped: int = 0
    reconnections: int = 0
    age: float | None = None
    """Of the last result, if the source is live."""
    interval: float = 0.0
    """The seconds that are due between results."""
    latest: float = field(default_factory=perf_counter)
    """When the last result was delivered, or else when the stream began."""
    decoder: str = ""
    decoders: Counter[str] = field(default_factory=Counter)
    """How many of the frames each decoder gave."""

    def add(self, frame: Frame, result: Result, stride: int) -> None:
        self.frames, self.latest, self.watched = self.frames + 1, perf_counter(), result.age is not None
        if frame.decoder:
            self.decoder = frame.decoder
            self.decoders[frame.decoder] += 1
        if self.watched:
            self.age, self.reconnections, self.interval = result.age, frame.reconnections, stride / frame.fps
            self.dropped += result.dropped
