import ctypes
import json
import time
from types import SimpleNamespace

import cv2
import pytest

from edgeattn import Detector
from edgeattn.diagnostics.bench import bench
from edgeattn.diagnostics.power import find_meter
from tests.support.boards import jetson, make_machine, rails
from tests.support.tiny import picture, tiny_model, write_tiny

QUICK = ("--seconds", 0.05, "--warmup", 0)


def test_the_command_prints_tables_and_writes_json(cli, tmp_path):
    model, photo, out = write_tiny(tmp_path / "[red]m.onnx"), tmp_path / "a.png", tmp_path / "bench.json"
    cv2.imwrite(str(photo), picture())
    code, text = cli(
        "bench",
        "--engine",
        model,
        "--source",
        photo,
        *QUICK,
        "--fps",
        100,
        "--layers",
        "--json",
        out,
        "--device",
        "cpu",
    )
    assert code == 0, text
    for expected in "[red]m.onnx", "ONNX Runtime", "p99", "At 100 frames/s", "CBAM (model.1)", "MiB at peak":
        assert expected in text
    result = json.loads(out.read_text())
    stages = result["sequential"]["latency_ms"]
    assert (result["format"], result["frame_hw"]) == (1, [120, 160])
    assert stages["total"]["mean"] >= sum(stages[stage]["mean"] for stage in ("preprocess", "inference", "postprocess"))
    assert 1 <= result["paced"]["frames"] <= 6
    assert {tuple(layer["attention"]) for layer in result["layers"]} == {(), ("CBAM (model.1)",)}


@pytest.mark.parametrize(
    "option, says",
    [
        (("--frame-size", "big"), "not a size"),
        (("--frame-size", "0x9"), "out of range"),
        (("--fps", 0), "above 0"),
        (("--seconds", "nan"), "above 0"),
    ],
)
def test_bad_options_are_explained(cli, tmp_path, option, says):
    code, text = cli("bench", "--engine", write_tiny(tmp_path / "m.onnx"), "--device", "cpu", *option)
    assert code == 1
    assert says in text


def test_the_model_is_never_overwritten(cli, tmp_path):
    model = write_tiny(tmp_path / "m.onnx")
    assert "overwritten" in cli("bench", "--engine", model, *QUICK, "--json", model).text


def test_only_an_earlier_report_is_replaced(cli, tmp_path):
    command = "bench", "--engine", write_tiny(tmp_path / "m.onnx"), *QUICK, "--json"
    (photo := tmp_path / "a.jpg").write_bytes(b"a photo")
    assert "overwritten" in cli(*command, photo, "--source", tmp_path).text and photo.read_bytes() == b"a photo"
    assert [cli(*command, tmp_path / "bench.json").code for _ in range(2)] == [0, 0]


def test_an_engine_on_a_jetson_gets_gpu_times_power_and_layers(standin, tmp_path):
    machine = make_machine(tmp_path, jetson() | rails(VDD_IN=2000, VDD_SOC=300))
    path = standin.write_engine(tmp_path / "m.engine", tiny_model(batch=2))
    result = bench(path, [picture()], seconds=0.3, warmup=0, layers=True, machine=machine)
    assert list(result["gpu_ms"]) == ["GPU engine and copies", "GPU engine"]
    assert result["power_source"] == "board: VDD_IN"
    for phase in result["sequential"], result["throughput"]:
        assert phase["joules_per_frame"] == pytest.approx(10 / phase["fps"])
    assert result["memory"]["gpu_bytes"] >= 2 * 64 * 64 * 3
    assert (result["machine"]["jetpack"], result["machine"]["power_mode"]) == ("6.2", "25W")
    assert [layer["ms"] for layer in result["layers"] if layer["attention"]] == [pytest.approx(0.25)] * 7
    json.dumps(result)


def test_a_camera_that_outpaces_the_model_misses_frames(tmp_path, monkeypatch):
    run_batch = Detector.run_batch
    monkeypatch.setattr(Detector, "run_batch", lambda *args, **kwargs: time.sleep(0.03) or run_batch(*args, **kwargs))
    paced = bench(write_tiny(tmp_path / "m.onnx"), [picture()], "cpu", seconds=0.1, warmup=0, fps=100)["paced"]
    assert paced["missed"] >= paced["frames"]


@pytest.mark.parametrize(
    "files, watts",
    [
        ({}, None),
        (rails(VDD_IN=1000, VDD_CPU_GPU_CV=400, VDD_SOC=300), 5),
        (rails(VDD_GPU_SOC=1000, VDD_CPU_CV=400, VIN_SYS_5V0=600) | rails(1, NC=0, VDDQ_VDD2_1V8AO=100), 10),
        (rails(VDD_GPU=900) | {"sys/bus/i2c/drivers/ina238/2-0044/hwmon/hwmon5/power1_input": "42000000\n"}, 42),
        (rails(VDD_IN=""), None),
    ],
)
def test_each_boards_rails_are_counted_once(tmp_path, files, watts):
    meter = find_meter(make_machine(tmp_path, files), None)
    assert (meter and meter.watts()) == (watts and pytest.approx(watts))


@pytest.mark.parametrize("status, watts", [(0, 71.5), (3, None)])
def test_nvml_is_asked_about_the_same_gpu(tmp_path, monkeypatch, status, watts):
    def read(device, milliwatts):
        milliwatts[0] = 71500
        return status

    nvml = SimpleNamespace(
        nvmlInit_v2=lambda: 0,
        nvmlDeviceGetHandleByPciBusId_v2=lambda bus_id, device: bus_id != b"0000:01:00.0",
        nvmlDeviceGetPowerUsage=read,
    )
    monkeypatch.setattr(ctypes, "CDLL", lambda name: nvml)
    meter = find_meter(make_machine(tmp_path, {}), "0000:01:00.0")
    assert (meter and meter.watts()) == watts
