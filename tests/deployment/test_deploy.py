import json
import re
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from html.parser import HTMLParser

import cv2
import numpy as np
import pytest

from edgeattn import Detector, deploy, detect
from edgeattn.backends.ort.session import open_session
from edgeattn.cli.deploy import print_deployment
from edgeattn.core.description.model_info import read_info
from edgeattn.core.own_files import LEDGER
from edgeattn.evaluation.datasets import load_dataset
from edgeattn.evaluation.evaluate import evaluate
from edgeattn.graph.photos import BUNDLED
from edgeattn.media.sources.images import read_image
from tests.support.builder import install_builder
from tests.support.exports import ultralytics_export
from tests.support.networks import DEMO, stored_network, write_pictures

pytest.importorskip("torch")
from tests.models.tiny import tiny_checkpoint


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("weights") / "<b>best&.safetensors", "CBAM")


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch):
    monkeypatch.setattr("edgeattn.deployment.measure._SECONDS", 0)


def names_in(folder):
    return {path.name for path in folder.iterdir()} - {LEDGER}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.sources = set(), "", []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.mark.slow
def test_int8_on_a_gpu_is_timed_against_fp16_and_reported(cli, standin, weights, tmp_path):
    install_builder(standin, "10.3.0")
    images, out = write_pictures(tmp_path / "images"), tmp_path / "out"
    for image in list(images.iterdir()):
        image.rename(images / f'{image.stem}"><script>.png')
    (tmp_path / "names.txt").write_text("<script>alert(1)</script>\n{{ 7 * 7 }}\né\n", "utf-8")
    options = "--precision", "int8", "--images", images, "--names", tmp_path / "names.txt"
    outcome = cli("deploy", "--weights", weights, "-o", out, *options)
    assert outcome.code == 0 and "times as fast" in outcome.text
    engines = {name: read_info(out / name).precision for name in names_in(out) if name.endswith(".engine")}
    assert engines == {"model.engine": "int8", "model.fp16.engine": "fp16"}
    page = Page(out / "report.html")
    assert not page.tags & {"script", "b", "link"} and all(source.startswith("data:") for source in page.sources)
    for text in ("<script>alert(1)</script>", "{{ 7 * 7 }}", '"><script>.png', weights.name, "Layer sensitivity"):
        assert text in page.text
    assert len(page.sources) == 12 and str(tmp_path) not in page.text and "output values are INT8" in page.text
    figures = json.loads(text := (out / "deploy.json").read_text())
    verdict, times = figures["verdict"], {name: each["milliseconds"] for name, each in figures["precisions"].items()}
    assert verdict["precision"] == min("fp16", "int8", key=lambda name: times[name]["p50"]) and verdict["ran_on_gpu"]
    assert not verdict["accuracy_proven"] and "no labels" in page.text and str(tmp_path.parent) not in text


@pytest.mark.slow
def test_the_folder_is_portable_and_changes_whole_or_not_at_all(cli, weights, tmp_path):
    out = tmp_path / "out"
    assert cli("deploy", "--weights", tmp_path / "missing.pt", "-o", out).code == 1 and not out.exists()
    assert cli("deploy", "--weights", weights, "-o", out, "--device", "cpu").code == 0
    assert names_in(out) == {"model.onnx", "model.fp32.onnx", "report.html", "deploy.json"}
    copied, images = shutil.copytree(out, tmp_path / "device"), write_pictures(tmp_path / "images", 1)
    assert cli("detect", "--engine", copied / "model.onnx", "--source", images).code == 0

    (out / "notes.txt").write_text("mine")
    before = {path: path.read_bytes() for path in out.iterdir()}
    assert cli("deploy", "--weights", weights, "-o", out, "--precision", "int8", "--images", images).code == 1
    assert {path: path.read_bytes() for path in out.iterdir()} == before
    assert cli("deploy", "--weights", weights, "-o", out, "--precision", "fp32", "--device", "cpu").code == 0
    assert names_in(out) == {"model.onnx", "report.html", "deploy.json", "notes.txt"}


@pytest.mark.slow
def test_a_model_that_finds_nothing_is_not_said_to_keep_everything(cli, tmp_path, caplog):
    outcome = cli("deploy", "--model", DEMO / "bccd.yaml", "--imgsz", 64, "-o", tmp_path, "--device", "cpu")
    for text in (outcome.text, Page(tmp_path / "report.html").text):
        assert "untrained weights" in text and "Ship nothing" in text and "100.0%" not in text
    assert caplog.text.count("untrained weights") == 1


@pytest.mark.slow
def test_page_file_result_and_terminal_agree_on_a_labelled_deployment(tmp_path, capsys):
    data = shutil.copytree(DEMO / "images", tmp_path / "<i>cells")
    for image in sorted(data.glob("*.jpg"))[:2]:
        shutil.copy(image, data / f"copy-{image.name}")
        label = image.with_suffix(".xml")
        (data / f"copy-{label.name}").write_text(label.read_text().replace(image.name, f"copy-{image.name}"))
    done = deploy(DEMO / "bccd.safetensors", tmp_path / "out", data=data, imgsz=160, device="cpu")
    print_deployment(done)
    figures, page = json.loads((done.path / "deploy.json").read_text()), Page(done.path / "report.html")
    exact, half = done.variants
    assert half.change.ap == pytest.approx(half.ap - exact.ap, abs=1e-9) and half.change.low < half.change.high
    assert figures["precisions"]["fp16"]["change"] == asdict(half.change)
    assert [each["name"] for each in figures["precisions"]["fp16"]["per_class"]] == list(done.export.info.names)
    assert (figures["data"]["name"], figures["data"]["images"], figures["check"]["against"]) == (
        data.name,
        6,
        "rebuild",
    )
    assert set(figures["files"]) == names_in(done.path) - {"deploy.json"} and figures["date"][:10] in page.text
    assert page.text.index(done.verdict.headline) < page.text.index("Precisions") and "i" not in page.tags
    for text in page.text, capsys.readouterr().out:
        for part in "Ship model.onnx (FP16), provisionally", str(half.change), "only 6 images", "rebuild", data.name:
            assert part in text


@pytest.mark.slow
@pytest.mark.parametrize("name", ["segment", "pose", "obb"])
def test_every_task_gets_its_own_ap_and_pictures(name, tmp_path):
    """The labels are the model's own best detections."""
    images, model = tmp_path / "data" / "images", ultralytics_export(name, tmp_path)
    shutil.copytree(BUNDLED, images, ignore=shutil.ignore_patterns("*.md"))
    cv2.imwrite(str(images / "flipped.jpg"), read_image(images / "coffee.jpg")[::-1])
    detect(model, [str(images)], txt=images.with_name("labels"), conf=0.3, max_det=5, device="onnxruntime")
    for labels in images.with_name("labels").glob("*.txt") if name == "pose" else ():  # Its keypoints lie anywhere.
        labels.write_text(re.sub(r"(?m)^(\d+)( \S+){4}", r"\1 0.5 0.5 1 1", labels.read_text()))
    info = read_info(model)
    shape = {"kpt_shape": list(info.head.extra)} if name == "pose" else {}
    (data := images.with_name("data.yaml")).write_text(json.dumps({"val": "images", "names": info.names, **shape}))
    done = deploy(model, tmp_path / "out", data=data, device="cpu")
    (exact, half), page = done.variants, Page(done.path / "report.html")
    assert exact.ap > 0 and half.change.ap == pytest.approx(half.ap - exact.ap, abs=1e-9)
    assert f"{exact.scores.measure[1:]} 50-95" in page.text and exact.scores.task == name and len(page.sources) == 8
    assert "the ONNX file that you gave" in page.text
    assert any(picture.found["fp16"].shapes and len(picture.labels) for picture in done.report.pictures)


def test_an_export_of_our_own_is_said_to_be_checked_against_its_file(tmp_path):
    stored_network().with_info(provenance={"compared_with": "fork"}).save(tmp_path / "m.onnx")
    done = deploy(tmp_path / "m.onnx", tmp_path / "out", precision="fp32", device="cpu")
    assert done.report.check.against == "onnx" and done.verdict.options == " --precision fp32"


def test_sigterm_leaves_nothing(cli, weights, tmp_path, monkeypatch):
    monkeypatch.setattr("edgeattn.api.steps.deployment.render", lambda *_: signal.raise_signal(signal.SIGTERM))
    assert cli("deploy", "--weights", weights, "-o", tmp_path, "--precision", "fp32", "--device", "cpu").code == 143
    assert not names_in(tmp_path)


def test_a_users_own_file_is_not_overwritten(cli, weights, tmp_path):
    (tmp_path / "model.onnx").write_text("mine")
    assert "would be overwritten" in cli("deploy", "--weights", weights, "-o", tmp_path).text
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.slow
@pytest.mark.parametrize("export", [None, "segment"])
def test_the_triton_client_gets_the_detectors_results(cli, weights, tmp_path, tmp_path_factory, export):
    """The server is a stand-in on loopback, made of Triton's own gRPC service definition."""
    grpc = pytest.importorskip("grpc")
    from google.protobuf import text_format
    from tritonclient.grpc import model_config_pb2, service_pb2, service_pb2_grpc

    source = [ultralytics_export(export, tmp_path_factory.mktemp("export"))] if export else [weights, "--batch", 2]
    assert cli("deploy", "--weights", *source, "-o", tmp_path, "--triton", "--device", "cpu").code == 0
    model = tmp_path / "triton" / "models" / "detector"
    config = text_format.Parse((model / "config.pbtxt").read_text(), model_config_pb2.ModelConfig())
    session = open_session(model / "1" / "model.onnx")
    for declared, real in zip(
        [*config.input, *config.output], session.get_inputs() + session.get_outputs(), strict=True
    ):
        assert (declared.name, list(declared.dims)) == (real.name, real.shape)

    class Server(service_pb2_grpc.GRPCInferenceServiceServicer):
        def ModelConfig(self, request, context):
            return service_pb2.ModelConfigResponse(config=config)

        def ModelInfer(self, request, context):
            assert (request.model_name, request.inputs[0].datatype) == (config.name, "UINT8")
            images = np.frombuffer(request.raw_input_contents[0], np.uint8).reshape(request.inputs[0].shape)
            arrays = session.run([each.name for each in config.output], {request.inputs[0].name: images})
            outputs = [{"name": each.name, "datatype": "FP32", "shape": each.dims} for each in config.output]
            return service_pb2.ModelInferResponse(outputs=outputs, raw_output_contents=[x.tobytes() for x in arrays])

    server = grpc.server(ThreadPoolExecutor(1))
    service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(Server(), server)
    url, photo = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}", write_pictures(tmp_path / "in", 1, (90, 130))
    server.start()
    try:
        command = [sys.executable, tmp_path / "triton" / "client.py", photo, "--url", url]
        remote = json.loads(subprocess.run(command, check=True, capture_output=True, timeout=60).stdout)["detections"]
    finally:
        server.stop(0)
    assert set(re.findall(r"from (edgeattn\S*) import", command[1].read_text())) == {"edgeattn"}
    with Detector(tmp_path / "model.onnx", device="cpu") as detector:
        local = detector(read_image(photo / "000.png"))
    assert len(local.xyxy) and remote == json.loads(local.to_json())


@pytest.mark.slow
def test_the_demo_finds_blood_cells_in_int8(cli, tmp_path):
    outcome = cli("demo", "-o", tmp_path)
    assert outcome.code == 0 and "p99" in outcome.text
    assert len(list((tmp_path / "pictures").glob("*.jpg"))) == 4
    assert evaluate(tmp_path / "model.onnx", load_dataset(DEMO / "images")).ap50 > 0.7
