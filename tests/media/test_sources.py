from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeattn import EdgeAttnError
from edgeattn.core.redact import redact
from edgeattn.media.sources.resolve import read_frames, resolve
from edgeattn.runtime.stream import resolve_all
from tests.support.media import numbered, write_image, write_video

HAS_GSTREAMER = cv2.videoio_registry.hasBackend(cv2.CAP_GSTREAMER)


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "set/a.jpg", "set/b [1].png", "set/deep/c.jpg", "0":
        Path(name).mkdir() if name == "0" else write_image(name)
    write_video("set/12:30 é.mp4", 2)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("set/a.jpg", ["a.jpg"]),
        ("set/b [1].png", ["b [1].png"]),
        ("set", ["12:30 é.mp4", "12:30 é.mp4", "a.jpg", "b [1].png", "c.jpg"]),
        ("set/**/*.jpg", ["a.jpg", "c.jpg"]),
        ([Path("set/deep"), "set/a.jpg"], ["c.jpg", "a.jpg"]),
        (numbered(0), ["frames"]),
        (np.stack([numbered(0)] * 2), ["frames"] * 2),
    ],
)
def test_finite_sources(files, source, expected):
    assert [Path(frame.source).name for frame in read_frames(source)] == expected


def test_a_list_file_as_windows_saves_it(files):
    Path("set/list.txt").write_bytes('\ufeffdeep\\c.jpg\r\n\r\n# a note\r\n "set/a.jpg" \r\n*.png'.encode())
    assert [frame.source for frame in read_frames("set/list.txt")] == ["set/deep/c.jpg", "set/a.jpg", "set/b [1].png"]


def test_a_list_file_may_name_cameras(files):
    Path("list.txt").write_text("set/a.jpg\nrtsp://me:secret@camera/1\n2\n")
    stills, *cameras = resolve("list.txt")
    assert stills == [Path("set/a.jpg")]
    assert [camera.name for camera in cameras] == ["rtsp://***@camera/1", "camera 2"]
    assert "secret" not in repr(cameras)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("missing.jpg", "'missing.jpg' does not exist"),
        ("", "does not exist"),
        ("0", "No images or videos"),
        ("set/*.gif", "No images or videos"),
        ("bad.txt", "bad.txt, line 2: 'gone.jpg' does not exist"),
        ("junk.mp4", "junk.mp4: it is damaged"),
        ("csi://front", "Write csi://0"),
        (3.5, "float is not a source"),
    ],
)
def test_bad_sources(files, source, message):
    Path("bad.txt").write_text("set/a.jpg\ngone.jpg")
    Path("junk.mp4").write_text("junk")
    with pytest.raises(EdgeAttnError, match=message):
        list(read_frames(source))


def test_a_usb_camera_takes_a_mode():
    (camera,) = resolve("1?height=720&width=1280")
    assert camera.address == 1
    assert camera.mode[1:] == ((cv2.CAP_PROP_FRAME_WIDTH, 1280), (cv2.CAP_PROP_FRAME_HEIGHT, 720))


def test_csi_becomes_a_pipeline(monkeypatch):
    monkeypatch.setattr(cv2.videoio_registry, "hasBackend", lambda _: True)
    (camera,) = resolve("csi://1?width=1920&height=1080&flip=2")
    for piece in "nvarguscamerasrc sensor-id=1", "width=1920,height=1080,framerate=30/1", "flip-method=2", "appsink":
        assert piece in camera.address


@pytest.mark.skipif(HAS_GSTREAMER, reason="needs an OpenCV without GStreamer")
@pytest.mark.parametrize("source", ["csi://0", "videotestsrc ! appsink"])
def test_missing_gstreamer_is_explained(source):
    with pytest.raises(EdgeAttnError, match="needs GStreamer"):
        resolve(source)


@pytest.mark.skipif(not HAS_GSTREAMER, reason="needs an OpenCV with GStreamer")
def test_gstreamer_pipelines(detector):
    finite = detector.stream("videotestsrc pattern=red num-buffers=12 ! video/x-raw,width=64,height=48")
    assert [result.detections.class_id.tolist() for result in finite] == [[2]] * 12
    with detector.stream("videotestsrc pattern=blue is-live=true ! queue") as live:
        assert next(live).age is not None


@pytest.mark.parametrize(
    ("address", "shown"),
    [
        ("rtsp://camera:554/live?channel=1&subtype=0", "rtsp://camera:554/live?channel=1&subtype=0"),
        ("rtsp://admin:p@ss/w#rd@camera/live", "rtsp://***@camera/live"),
        ("https://camera/v.m3u8?sig=abc&channel=2&bare", "https://camera/v.m3u8?sig=***&channel=2&***"),
        ("rtsp://camera/user=admin&password=abc&channel=1", "rtsp://camera/user=***&password=***&channel=1"),
        ("rtmp://server/live/abc", "rtmp://server/live/***"),
        ("rtspsrc location=rtsp://a:b@camera/1 ! fakesink", "rtspsrc location=rtsp://***@camera/1 ! fakesink"),
        ('rtspsrc user-id=a user-pw="b c" ! fakesink', "rtspsrc user-id=a user-pw=*** ! fakesink"),
        ("rtsp://camera/Streaming/Channels/101", "rtsp://camera/Streaming/Channels/101"),
        ("rtsp://camera/h264Preview_01_main", "rtsp://camera/h264Preview_01_main"),
        ("http://camera/axis-cgi/mjpg/video.cgi", "http://camera/axis-cgi/mjpg/video.cgi"),
        ("https://host/images/front-door_0012.jpg", "https://host/images/front-door_0012.jpg"),
        ("http://host/live/john/hunter/12.ts", "http://host/live/***/***/12.ts"),
        ("rtsp://camera/7391/ch0_0.h264", "rtsp://camera/***/ch0_0.h264"),
        ("admin:abc@camera/live", "***@camera/live"),
        ("photos/me@2x.png", "photos/me@2x.png"),
    ],
)
def test_redaction(address, shown):
    assert redact(address) == shown


@given(st.text("@:/?#&=!%*'\" ;a", max_size=6), st.sampled_from(["rtsp://me:{}@camera/live", "rtsp:/me:{}@camera"]))
def test_no_part_of_a_password_survives(middle, template):
    shown = redact(template.format(f"Q{middle}Z"))
    assert "Q" not in shown and "Z" not in shown


@pytest.mark.parametrize(
    "template",
    [
        "rtsps://console:7441/{}?enableSrtp",
        "rtsp://camera/user=admin_password={}_channel=1_stream=0.sdp",
        "rtsp://camera/channel=1_pwd={}",
        "https://host/hls/{}.m3u8",
        "https://host/snapshot/{}.jpg",
        "https://host/file/bot123:{}/a.mp4",
        "http://nvr/{}/mjpeg/group/1",
        "http://host/live;jsessionid={}",
        "rtmps://host/app/{}",
        "rtspsrc location=rtsp://camera/{} ! fakesink",
    ],
)
@pytest.mark.parametrize("secret", ["tlJwpbo6", "5nPr7RCmueGTKMP7", "3f2b8c1e-9d4a-4c7b-8e21-0a5d6f7c9b13"])
def test_a_key_in_the_path_is_hidden(template, secret):
    shown = redact(template.format(secret))
    assert not any(secret[start : start + 4] in shown for start in range(len(secret) - 3))


def test_cameras_that_differ_only_in_their_secrets_stay_apart():
    assert redact("rtsp://nvr/5nPr7RCmueGTKMP7") != redact("rtsp://nvr/8xQw2LZkvbNHYDF4")
    names = [camera.name for camera in resolve_all(["rtsp://nvr/hunter2", "rtsp://nvr/sesame"])]
    assert names == ["rtsp://nvr/***", "rtsp://nvr/***#2"]
