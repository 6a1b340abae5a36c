import av
import cv2
import numpy as np
import pytest

from edgeattn import EdgeAttnError
from edgeattn.media.sources.capture import CaptureDecoder
from edgeattn.media.sources.ffmpeg import FFmpegDecoder
from edgeattn.media.sources.resolve import read_video
from tests.support.media import number_of, numbered, write_image, write_video

COUNT = 70
B_FRAMES = {"x264-params": "bframes=3:b-adapt=0:keyint=24:open-gop=1"}


def encode(path, codec="libx264", options=B_FRAMES, times=range(COUNT), decoding_order=False):
    with av.open(str(path), "w") as file:
        video = file.add_stream(codec, 25, dict(options))
        context = video.codec_context
        context.width, context.height, context.pix_fmt = 128, 128, "yuvj420p" if codec == "mjpeg" else "yuv420p"
        frames = [av.VideoFrame.from_ndarray(numbered(number), "bgr24") for number in range(COUNT)]
        for frame, time in zip(frames, times, strict=True):
            frame.pts = time
        for number, packet in enumerate(packet for frame in [*frames, None] for packet in video.encode(frame)):
            if decoding_order:
                packet.pts = packet.dts = number
            file.mux(packet)
    return path


@pytest.mark.parametrize(
    "name, options, saves",
    [
        ("a.mp4", {}, True),
        ("closed.mp4", {"options": {"x264-params": "bframes=3:b-adapt=0:keyint=9"}}, True),
        ("camera.mp4", {"options": {"x264-params": "bframes=0:keyint=10"}}, True),
        ("refreshing.mp4", {"options": {"x264-params": "bframes=0:keyint=10:intra-refresh=1"}}, False),
        ("uneven.mkv", {"times": [number * 2 - number % 3 // 2 for number in range(COUNT)]}, True),
        ("trimmed.mp4", {"times": range(-5, COUNT - 5)}, True),
        ("wrong-times.mp4", {"decoding_order": True}, False),
        ("a.ts", {}, False),
        ("a.avi", {"codec": "mjpeg", "options": {}}, True),
    ],
)
def test_a_stride_gives_the_very_frames_of_a_full_read_and_decodes_fewer(tmp_path, monkeypatch, name, options, saves):
    path, decode, decoded = encode(tmp_path / name, **options), FFmpegDecoder._decode, []
    every = list(read_video(path))
    monkeypatch.setattr(FFmpegDecoder, "_decode", lambda *args: decoded.extend(frames := decode(*args)) or frames)
    for stride in 2, 3, 100, 7:
        decoded.clear()
        for frame, expected in zip(read_video(path, stride=stride), every[::stride], strict=True):
            assert frame.index == expected.index and np.array_equal(frame.bgr, expected.bgr)
            assert frame.seconds == expected.seconds or "wrong" in name
    assert (len(decoded) < len(every)) == saves


def test_opencv_only_grabs_the_frames_in_between(tmp_path):
    path = str(encode(tmp_path / "a.avi", "mjpeg", {}))
    every, some = ([bgr for bgr, _ in CaptureDecoder(cv2.VideoCapture(path), "", True).pictures(n)] for n in (1, 4))
    assert len(every) == COUNT and np.array_equal(some, every[::4])


def test_videos_iterables_and_pages_are_thinned_but_no_image_file_is_left_out(detector, tmp_path):
    frames = [numbered(number) for number in range(7)]
    cv2.imwritemulti(str(tmp_path / "pages.tif"), frames)
    for source in write_video(tmp_path / "a.mp4", 7), iter(frames), tmp_path / "pages.tif":
        assert [(each.index, number_of(each)) for each in detector.stream(source, stride=3)] == [(0, 0), (3, 3), (6, 6)]
    assert len(list(detector.stream([write_image(tmp_path / f"{n}.png") for n in range(3)], stride=3))) == 3


@pytest.mark.parametrize("stride", [0, -1, 2.5, 10**30])
def test_a_bad_stride_is_refused(detector, stride):
    with pytest.raises(EdgeAttnError, match="whole number"):
        detector.stream(numbered(0), stride=stride)
