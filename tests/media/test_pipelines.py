"""CSI cameras and users' pipelines, in the system's Python, since pip's OpenCV has no GStreamer."""

import json
import subprocess
import sysconfig

import pytest

from tests.support.cameras import SYSTEM_PYTHON, RtspServer, need_gstreamer
from tests.support.media import PERIOD, ROOT, ffmpeg, needs_ffmpeg, write_video

_READ = """
import itertools, json, sys, threading
from dataclasses import replace
sys.path += sys.argv[1:3]
try:
    import cv2, gi, simplejpeg
    gi.require_version("Gst", "1.0")
except (ImportError, ValueError):
    sys.exit(77)
from gi.repository import GObject, Gst
from edgeattn import EdgeAttnError
from edgeattn.media.sources.live import parse_camera
Gst.init(None)

def stand_in(name, elements, setting):
    def build(self):
        Gst.Bin.__init__(self)
        self.add(inner := Gst.parse_bin_from_description(elements, True))
        for pad in inner.pads:
            self.add_pad(Gst.GhostPad.new(pad.name, pad))
    members = {"__init__": build, "__gstmetadata__": (name,) * 4, setting: GObject.Property(type=int)}
    Gst.Element.register(None, name, 0, type(name.title(), (Gst.Bin,), members))

stand_in("nvarguscamerasrc", "videotestsrc is-live=true pattern=red", "sensor_id")
stand_in("nvvidconv", "videoconvert", "flip_method")
for source in sys.argv[3:]:
    camera = parse_camera(source)
    frames = replace(camera, address=camera.address.replace("(memory:NVMM)", "")).frames(threading.Event())
    try:
        seen = [
            [frame.source, frame.decoder, frame.arrived is not None, frame.bgr.shape, frame.bgr[48, 34].tolist()]
            for frame in itertools.takewhile(lambda frame: frame.arrived is None or frame.index < 3, frames)
        ]
    except EdgeAttnError as error:
        seen = str(error)
    frames.close()
    print(json.dumps(seen))
"""


@needs_ffmpeg
def test_csi_cameras_and_pipelines_run_in_gstreamer(tmp_path):
    need_gstreamer()
    clip = write_video(tmp_path / "a b.mp4")
    ffmpeg("-stream_loop", 9, "-i", clip, "-c", "copy", "-live", 1, tmp_path / "a.mkv")
    with RtspServer(tmp_path / "a.mkv") as server:
        sources = [
            "csi://0?width=320&height=240&fps=15&flip=2",
            f'filesrc location="{clip}" ! qtdemux ! avdec_h264',
            f"rtspsrc latency=0 location={server.url.replace('//', '//admin:hunter2@')} ! rtph264depay ! avdec_h264",
            f"filesrc location={tmp_path}/missing.mp4 ! qtdemux ! avdec_h264",
        ]
        command = [SYSTEM_PYTHON, "-B", "-I", "-c", _READ, ROOT, sysconfig.get_path("platlib"), *sources]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    if done.returncode == 77:
        pytest.skip("needs python3-opencv and python3-gst-1.0, for the same release of Python as this one")
    assert done.returncode == 0 and "hunter2" not in done.stdout + done.stderr, done.stderr
    csi, file, rtsp, missing = map(json.loads, done.stdout.splitlines())
    assert [frame[1:4] for frame in csi] == [["GStreamer", True, [240, 320, 3]]] * 3
    assert [frame[2] for frame in file] == [False] * PERIOD and [frame[2] for frame in rtsp] == [True] * 3
    assert all(frames[0][4] == pytest.approx([0, 0, 255], abs=8) for frames in (csi, file, rtsp))
    assert "Cannot open" in missing
