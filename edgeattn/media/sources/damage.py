"""Noticing that a recording has lost frames. FFmpeg passes over most damage without an error."""

import av

_RESYNCING_FORMATS = ("matroska,webm", "flv")
"""Their packets lie end to end, and their readers skip in silence to the next one that makes sense."""
_SKIPPED_BYTES = 1024


class Inspector:
    """Sees each packet of every stream, and compares what came with what the container declares."""

    def __init__(self, container: av.container.InputContainer, stream: av.VideoStream, fps: float) -> None:
        self.failure: av.FFmpegError | None = None
        """What ended the reading early."""
        self._stream, self._period = stream, 1 / fps
        self._declared = _declared_seconds(container, stream)
        self._resyncs = container.format.name in _RESYNCING_FORMATS
        self.doubtful = False
        """Whether any packet so far was marked as bad, or came after skipped bytes."""
        self._keyed = self._suspect = self._ends_badly = False
        self._bad_frames = self._holes = 0
        self._next_byte: int | None = None
        self._latest: float | None = None
        self._end, self._longest_step = 0.0, self._period

    def saw_packet(self, packet: av.Packet) -> None:
        if self._resyncs and (position := packet.pos) is not None:
            self._suspect |= position - (self._next_byte or position) > _SKIPPED_BYTES
            self._next_byte = position + packet.size
        self._ends_badly = packet.is_corrupt
        self._suspect |= self._ends_badly
        self.doubtful |= self._suspect
        is_video = packet.stream is self._stream
        self._keyed |= is_video and packet.is_keyframe
        if (stamp := packet.dts if packet.pts is None else packet.pts) is None:
            return
        unit = float(packet.time_base)
        seconds = stamp * unit
        self._end = max(self._end, seconds + ((packet.duration or 0) * unit or self._period))
        if is_video:
            step = 0.0 if self._latest is None else seconds - self._latest
            # Joined recordings have a bad packet and no pause, and a camera that skips frames has only the pause.
            self._holes += self._suspect and step > self._longest_step + self._period / 2
            self._suspect = self._ends_badly
            self._latest, self._longest_step = seconds - min(step, 0), max(self._longest_step, step)

    def saw_bad_frame(self) -> None:
        self._bad_frames += self._keyed  # A recording of a broadcast may begin between key frames.

    def verdict(self) -> str | None:
        if isinstance(self.failure, av.error.ExitError | av.error.TimeoutError):
            return "stalled, and is cut short"
        if self.failure:
            return f"is cut short by an error ({self.failure.strerror})"
        if self._end < self._declared - 1.5 * self._longest_step:
            return f"is damaged or cut short: it holds {self._end:.1f} s of the {self._declared:.1f} s that it declares"
        if self._ends_badly:
            return "is cut short in the middle of a frame"
        if self._bad_frames or self._holes:
            return "is damaged: some of its frames are missing or were decoded wrongly"
        return None


def _declared_seconds(container: av.container.InputContainer, stream: av.VideoStream) -> float:
    if container.format.name == "avi":  # FFmpeg shortens the duration of a cut one to suit its size.
        return float(stream.frames * (stream.time_base or 0)) if stream.frames < 1 << 30 else 0
    if container.format.flags & av.format.Flags.no_timestamps.value:  # It is a guess from the bit rate.
        return 0
    return ((container.duration or 0) + min(container.start_time or 0, 0)) / av.time_base
