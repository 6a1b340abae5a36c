"""Each script in examples/, run as a user runs it."""

import ast
import json
import os
import queue
import shutil
import socket
import subprocess
import sys
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import cv2
import pytest

import edgeattn
from edgeattn.media.writers.recorder import Recorder
from tests.support.media import wait_until, write_video
from tests.support.networks import stored_network, write_pictures
from tests.support.tiny import picture

EXAMPLES = Path(__file__).parents[2] / "examples"
MOSQUITTO = shutil.which("mosquitto", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")


def command(name, *args):
    return [sys.executable, EXAMPLES / f"{name}.py", *map(str, args)]


def run(name, *args):
    return subprocess.run(command(name, *args), capture_output=True, text=True, timeout=600)


@contextmanager
def running(arguments):
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    """Red goes right, trembles at x = 64, and goes on. Green goes left. Blue goes right, at the bottom, and blinks."""
    red = [*range(4, 48, 4), *[46, 50] * 5, *range(52, 96, 4)]
    recorder = Recorder(path := tmp_path_factory.mktemp("video") / "a.mp4", (128, 128), 10)
    for number, left in enumerate(red):
        green, blue = 96 - 3 * number, 2 + 3 * number
        boxes = {"red": (left, 4, left + 32, 36), "green": (green, 48, green + 28, 76)}
        boxes |= {"blue": (blue, 92, blue + 28, 120)} if number != 25 else {}
        recorder.add(picture(128, 128, **boxes), number / 10)
    recorder.close()
    return path


def test_they_use_only_public_names_and_are_all_listed():
    for script in EXAMPLES.glob("*.py"):
        nodes = list(ast.walk(ast.parse(script.read_text())))
        imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and "edgeattn" in node.module]
        names = {alias.name for node in imports for alias in node.names}
        names |= {n.attr for n in nodes if isinstance(n, ast.Attribute) and getattr(n.value, "id", "") == "edgeattn"}
        assert names and names <= set(edgeattn.__all__) and all(node.module == "edgeattn" for node in imports)
        assert f"({script.name})" in (EXAMPLES / "README.md").read_text()


def test_each_crossing_counts_once_and_only_between_the_lines_ends(model, video):
    *events, total = run("count_line", model, video, "--line", 64, 0, 64, 84).stdout.splitlines()
    assert sorted((words[2], words[-1]) for words in map(str.split, events)) == [("green", "right"), ("red", "left")]
    assert total == "1 to the left, 1 to the right"


def test_zones_count_entries_and_pass_over_a_missed_frame(model, video):
    zones = "--zone", "east=64,84 128,84 128,128 64,128", "--zone", "middle=40,40 88,40 88,84 40,84"
    *events, east, middle = run("zones", model, video, *zones, "--hold", 0.25).stdout.splitlines()
    assert [event.partition(": ")[2] for event in events] == ["1 in middle", "1 in east", "0 in middle"]
    assert [float(event.split()[0]) for event in events] == pytest.approx([0.8, 1.6, 2.4], abs=0.15)
    assert (east, middle) == ("1 entered east", "1 entered middle")


def test_the_endpoint_answers_as_the_detector_does_and_refuses_bad_uploads(model, detector):
    frame = picture(red=(20, 20, 80, 90))
    png = cv2.imencode(".png", frame)[1].tobytes()
    with running(command("http_endpoint", model, "--port", 0)) as server:
        address = urlsplit(server.stdout.readline().split()[-1])
        assert address.hostname == "127.0.0.1"

        def post(body, path="/detect", **headers):
            with closing(HTTPConnection(address.netloc, timeout=60)) as connection:
                connection.request("POST", path, body, headers)
                response = connection.getresponse()
                return response.status, json.load(response)

        for damaged in b"", b"words", png[:100]:
            status, answer = post(damaged)
            assert status == 400 and "the upload" in answer["error"] and "/" not in answer["error"]
        assert post(None, **{"Content-Length": "20000001"})[0] == 413
        assert (post(None, **{"Content-Length": "-1"})[0], post(b"", "/other")[0]) == (411, 404)
        status, answer = post(png)
    assert status == 200 and [each["name"] for each in answer["detections"]] == ["red"]
    assert answer["detections"] == json.loads(detector(frame).to_json())


@contextmanager
def broker(folder, anonymous):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (config := folder / "broker.conf").write_text(f"listener {port} 127.0.0.1\nallow_anonymous {anonymous}\n")

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with running([MOSQUITTO, "-c", config]):
        wait_until(listens)
        yield port


@pytest.mark.skipif(not MOSQUITTO, reason="needs the mosquitto broker")
def test_every_frame_reaches_a_subscriber_and_a_refused_login_is_an_error(model, tmp_path):
    paho = pytest.importorskip("paho.mqtt.client")
    video, inbox = write_video(tmp_path / "a.mp4", 6), queue.Queue()
    client = paho.Client(paho.CallbackAPIVersion.VERSION2)
    client.on_subscribe = lambda *_: inbox.put("ready")
    client.on_message = lambda _client, _data, message: inbox.put(json.loads(message.payload))
    with broker(tmp_path, "true") as port:
        client.connect("127.0.0.1", port)
        client.subscribe("site/gate", 1)
        client.loop_start()
        try:
            assert inbox.get(timeout=60) == "ready"
            assert run("mqtt", model, video, "--port", port, "--topic", "site/gate").returncode == 0
            messages = [inbox.get(timeout=60) for _ in range(6)]
        finally:
            client.disconnect()
            client.loop_stop()
    seen = [(one["frame"], each["name"], each["track_id"]) for one in messages for each in one["detections"]]
    assert seen == [(number, "red", 1) for number in range(6)]
    with broker(tmp_path, "false") as port:
        refused = run("mqtt", model, video, "--port", port, "--patience", 2)
    assert refused.returncode == 1 and "Not authorized" in refused.stderr


@pytest.mark.slow
def test_the_pipeline_deploys_and_detects_with_the_chosen_file(tmp_path):
    """The labels are the model's own detections."""
    (network := stored_network()).save(model := tmp_path / "m.onnx")
    images, data = write_pictures(tmp_path / "images", 12), tmp_path / "data.yaml"
    edgeattn.detect(model, [str(images)], txt=tmp_path / "labels", device="onnxruntime")
    data.write_text(json.dumps({"val": "images", "names": network.info.names}))
    done = run("pipeline", model, data, images, "--output", tmp_path / "out", "--allow-unproven")
    verdict = json.loads((tmp_path / "out" / "deploy.json").read_text())["verdict"]
    assert done.returncode == 0 and verdict["headline"] in done.stdout and "int8: AP" in done.stdout
    counts = [int(line.split()[-2]) for line in done.stdout.splitlines() if line.endswith(" found")]
    assert len(counts) == 12 and sum(counts) > 0
