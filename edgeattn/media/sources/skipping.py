"""Taking every nth frame of a video, while decoding as few of the others as its codec allows."""

from bisect import bisect_left, bisect_right, insort
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

import av

Decode = Callable[[av.Packet | None], Iterable[av.VideoFrame]]
_TIMED_FORMATS = ("mp4", "matroska")
"""They hold a frame a packet, with times that never jump back."""
_REORDERING = 32
"""More packets than come between a frame's place in an H.264 file and its place on the screen."""
_LONGEST_TAIL = 256
_SLICE, _IDR_SLICE = 1, 5


def every_nth(
    packets: Iterator[av.Packet | None], decode: Decode, stream: av.VideoStream, stride: int, finite: bool
) -> Iterator[av.VideoFrame]:
    """Frames 0, `stride`, 2 * `stride` and so on. A packet of None asks for the frames that the decoder holds."""
    codec = stream.codec_context
    if stride > 1 and codec.codec.intra_only:
        wanted = (packet for number, packet in enumerate(packets) if packet is None or not number % stride)
        return (frame for packet in wanted for frame in decode(packet))
    if stride > 1 and finite and codec.name == "h264" and any(map(stream.container.format.name.count, _TIMED_FORMATS)):
        return _H264(codec, stride).frames(packets, decode)
    return islice((frame for packet in packets for frame in decode(packet)), 0, None, stride)


class _H264:
    """Numbers the packets by their times before they are decoded, and leaves out those that no wanted frame needs."""

    def __init__(self, codec: av.VideoCodecContext, stride: int) -> None:
        self._codec, self._stride = codec, stride
        self._times: list[int] = []
        """Of the frames that have been read and not yet shown, in order."""
        self._number = 0
        """That of the first of those."""

    def frames(self, packets: Iterator[av.Packet | None], decode: Decode) -> Iterator[av.VideoFrame]:
        codec, times, ahead, passed = self._codec, self._times, deque[av.Packet | None](), set[int]()
        tail, wanted, interlaced = min(self._stride, _LONGEST_TAIL), 0, False
        # Some files give the order of decoding as their times. Those are true only if there is no other order.
        timed = not codec.has_b_frames
        while True:
            for packet in islice(packets, tail + _REORDERING - len(ahead)):
                ahead.append(packet)
                if (time := _time(packet)) is not None:
                    timed |= bool(times) and time < times[-1]
                    insort(times, time)
            if not ahead:
                return
            packet, codec.skip_frame = ahead.popleft(), "DEFAULT"
            if packet is not None and self._number and timed and not interlaced and self._is_unwanted(packet):
                passed.add(packet.pts or 0)
                needed = (each for each in islice(ahead, tail) if _restarts(each) or not self._is_unwanted(each))
                if _restarts(next(needed, None)):
                    continue
                codec.skip_frame = "NONREF"  # The decoder passes over it, unless another frame refers to it.
            for frame in decode(packet):
                interlaced |= frame.interlaced_frame  # Each field may have a packet of its own.
                if frame.pts is not None:
                    place, end = bisect_left(times, frame.pts), bisect_right(times, frame.pts)
                    self._number += len(passed.intersection(times[:place]))
                    passed.difference_update(times[:end])
                    del times[: min(place + 1, end)]
                if self._number >= wanted:
                    wanted += self._stride
                    yield frame
                self._number += 1

    def _is_unwanted(self, packet: av.Packet | None) -> bool:
        if (time := _time(packet)) is None:
            return False
        place = bisect_left(self._times, time)
        return bisect_right(self._times, time) == place + 1 and (self._number + place) % self._stride > 0


def _time(packet: av.Packet | None) -> int | None:
    """None for a packet that gives no frame."""
    return None if packet is None or packet.is_discard else packet.pts


def _restarts(packet: av.Packet | None) -> bool:
    """Whether it is an IDR frame, after which none refers to an earlier one. Not every key frame is."""
    if packet is None or not packet.is_keyframe:
        return False
    content, start = memoryview(packet), 0  # type: ignore[arg-type]
    while start + 4 < len(content):  # Each unit has four bytes of length, and then its type.
        end, kind = start + 4 + int.from_bytes(content[start : start + 4], "big"), content[start + 4] & 31
        if kind in (_SLICE, _IDR_SLICE):
            return kind == _IDR_SLICE and end <= len(content)
        start = end
    return False
