"""The runtime on a real GPU and TensorRT. Needs neither PyTorch nor CuPy."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from edgeattn import Detector, EdgeAttnError
from edgeattn.backends.cuda.driver import Stream, find_gpu
from edgeattn.backends.tensorrt.gpu_letterbox import build_plain
from edgeattn.backends.tensorrt.library import load_tensorrt
from edgeattn.core.system.machine import Machine
from edgeattn.diagnostics.bench import bench
from edgeattn.diagnostics.doctor.checks import diagnose
from tests.support.tiny import picture, tiny_model

pytestmark = pytest.mark.gpu
BOX = (10, 20, 60, 80)


@pytest.fixture(scope="module")
def gpu():
    return find_gpu() or pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(
    scope="module", params=[{}, {"batch": 2, "input_layout": "float_nchw_rgb", "output_layout": "anchors_nms"}]
)
def engine(request, gpu, tmp_path_factory):
    model, path = tiny_model(**request.param), tmp_path_factory.mktemp("engine") / "m.engine"
    with gpu.current():
        path.write_bytes(build_plain(load_tensorrt(), model.SerializeToString(), model.metadata_props[0].value))
    return path


def test_threads_get_their_own_results_from_cuda_graphs(engine):
    with Detector(engine) as detector, ThreadPoolExecutor(12) as pool:
        assert "CUDA graph" in detector.backend or "RTX" in detector.backend  # RTX needs a build flag for that
        lefts = list(range(0, 120, 5)) * 20
        found = pool.map(lambda x: detector(picture(red=(x, 20, x + 20, 80))), lefts)
        np.testing.assert_allclose([each.xyxy[0, 0] for each in found], lefts, atol=0.1)


@pytest.mark.parametrize("planar", [False, True])
def test_a_cropped_frame_on_the_gpu_is_waited_for_and_detected(gpu, engine, planar):
    padded = np.pad(picture(red=BOX), ((3, 4), (5, 6), (0, 0)))
    memory = gpu.pinned_array(padded.transpose(2, 0, 1).shape if planar else padded.shape, "uint8")
    whole = memory.transpose(1, 2, 0) if planar else memory
    whole[:] = padded
    view = whole[3:-4, 5:-6]
    with Detector(engine) as detector, gpu.current(), Stream(gpu) as stream:
        address = stream.device_memory(memory.nbytes)
        stream.upload(address, memory)
        data = address + view.ctypes.data - memory.ctypes.data, False
        interface = {**view.__array_interface__, "data": data, "stream": int(stream.handle)}
        for found in detector([SimpleNamespace(__cuda_array_interface__=interface), view]):
            np.testing.assert_allclose(found.xyxy, [BOX], atol=0.1)


def test_closing_gives_the_memory_back(gpu, engine):
    def free_after(cycles):
        for _ in range(cycles):
            with Detector(engine) as detector:
                detector(picture())
        return gpu.free_memory()

    assert free_after(2) - free_after(20) < 16 << 20


def test_a_real_plan_that_is_cut_short_says_so(engine, tmp_path):
    (tmp_path / "cut.engine").write_bytes(engine.read_bytes()[:-100])
    with pytest.raises(EdgeAttnError, match="cut short"):
        Detector(tmp_path / "cut.engine")


def test_a_process_that_never_closes_exits_cleanly(engine):
    script = "import sys, numpy, edgeattn; d = edgeattn.Detector(sys.argv[1]); d(numpy.zeros((9, 9, 3), 'uint8'))"
    done = subprocess.run([sys.executable, "-c", script, engine], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")


def test_bench_reads_the_gpus_clock_and_layers(engine):
    result = bench(engine, [picture()], seconds=0.3, warmup=0.1, layers=True)
    assert result["gpu_ms"]["GPU engine"]["p50"] > 0
    assert sum(layer["ms"] for layer in result["layers"]) > 0


def test_the_doctors_engine_runs(gpu):
    assert "right answer" in {finding.topic: finding.text for finding in diagnose(Machine())}["Engine test"]
