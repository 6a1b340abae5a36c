"""A real RTSP server on loopback, and software in the place of NVIDIA's decoders."""

import shutil
import subprocess
from functools import cache
from pathlib import Path

import pytest

SYSTEM_PYTHON = "/usr/bin/python3"
_SERVE = """
import sys, gi
gi.require_versions({"Gst": "1.0", "GstRtspServer": "1.0"})
from gi.repository import GLib, Gst, GstRtspServer
Gst.init(None)
server, factory = GstRtspServer.RTSPServer(address="127.0.0.1", service=sys.argv[2]), GstRtspServer.RTSPMediaFactory()
factory.set_launch(f'( multifilesrc location="{sys.argv[1]}" num-buffers=1 ! matroskademux ! rtph264pay name=pay0 )')
server.get_mount_points().add_factory("/live", factory)
assert server.attach(None)
print(server.get_bound_port(), flush=True)
GLib.MainLoop().run()
"""


@cache
def _succeeds(*command):
    return bool(shutil.which(command[0])) and not subprocess.run(command, capture_output=True).returncode


def need_gstreamer():
    if not all(_succeeds("gst-inspect-1.0", "--exists", element) for element in ("gdppay", "avdec_h264", "h264parse")):
        pytest.skip("needs gstreamer1.0-tools, -libav, -plugins-good and -plugins-bad")


class RtspServer:
    """GStreamer's server, which plays H.264 in Matroska to each client. Made with `-live 1`, it looks like a camera."""

    def __init__(self, video, port=0):
        need_gstreamer()
        if not _succeeds(SYSTEM_PYTHON, "-c", "import gi; gi.require_version('GstRtspServer', '1.0')"):
            pytest.skip("needs python3-gi and gir1.2-gst-rtsp-server-1.0")
        self.video, self.port = Path(video), port

    def start(self):
        command = [SYSTEM_PYTHON, "-c", _SERVE, self.video, str(self.port)]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE)
        with self.process.stdout:
            self.port = int(self.process.stdout.readline())
        self.url = f"rtsp://127.0.0.1:{self.port}/live"
        return self

    def kill(self, *_):
        self.process.kill()
        self.process.wait()

    __enter__, __exit__ = start, kill
