"""Running a model that OpenVINO has compiled."""

import threading
from dataclasses import replace
from io import BytesIO
from typing import Any

import numpy as np

from edgeattn.backends.lanes import Backend, Lane, Outputs, cpu_lanes
from edgeattn.backends.openvino.compiled import Compiled
from edgeattn.backends.openvino.library import core, load_openvino
from edgeattn.core.description.metadata import ModelInfo
from edgeattn.core.errors import EdgeAttnError
from edgeattn.core.system.forking import abandon
from edgeattn.core.system.machine import usable_cores

_BELOW_ROUNDING = 0.97
"""The graph may compare scores with the floor in BF16, and must not pass over one that FP32 puts above it."""


def settings(floats: str, streams: int = 1) -> dict[str, Any]:
    """With one stream a frame is spread over the cores. With several, each frame has its own."""
    # Pinned threads would collide with the decoders' and with those of other detectors.
    common = {"INFERENCE_PRECISION_HINT": floats, "ENABLE_CPU_PINNING": False}
    if streams == 1:
        return {**common, "PERFORMANCE_HINT": "LATENCY"}
    return {
        **common,
        "PERFORMANCE_HINT": "THROUGHPUT",
        "NUM_STREAMS": str(streams),
        "INFERENCE_NUM_THREADS": usable_cores(),
    }


class OpenVinoBackend(Backend):
    """OpenVINO is imported by the first call, so a process that forks before that leaves each child its own."""

    on_gpu = False

    def __init__(self, info: ModelInfo, compiled: Compiled) -> None:
        self._models: dict[int, Any] = {}
        super().__init__()
        self.info, self.compiled, self.name, self.concurrency = info, compiled, compiled.name, cpu_lanes()
        self._loading = threading.Lock()

    def model(self, pipelined: bool) -> Any:
        streams = self.concurrency if pipelined else 1
        with self._loading:
            if streams not in self._models:
                self._models[streams] = self.load(settings(self.compiled.floats, streams))
            return self._models[streams]

    def load(self, config: dict[str, Any]) -> Any:
        try:
            return core().import_model(BytesIO(self.compiled.blob), "CPU", config)
        except RuntimeError as error:
            raise EdgeAttnError(f"OpenVINO cannot load its compiled model: {error}\nUse device onnxruntime.") from error

    def _new_lane(self) -> Lane:
        return OpenVinoLane(self)

    def _prepare(self, lane: Lane, pipelined: bool) -> None:
        assert isinstance(lane, OpenVinoLane)
        if pipelined not in lane.requests:
            lane.requests[pipelined] = lane.request_of(self.model(pipelined))
        lane.request = lane.requests[pipelined]

    def after_fork(self) -> None:
        abandon(self._models)
        self._models, self._loading = {}, threading.Lock()
        super().after_fork()

    def _release(self) -> None:
        self._models.clear()


class OpenVinoLane(Lane):
    """OpenVINO reads the canvas where it was resized, and its outputs are read where it wrote them."""

    request: Any

    def __init__(self, backend: OpenVinoBackend) -> None:
        info, compiled = backend.info, backend.compiled
        if compiled.dtype == "uint8":
            info = replace(info, input_layout="uint8_nhwc_bgr")
        super().__init__(info, np.zeros(compiled.shape, compiled.dtype))
        self._backend, self.requests = backend, dict[bool, Any]()
        self._floor = np.zeros(1, np.float32)

    def request_of(self, model: Any) -> Any:
        request = model.create_infer_request()
        for index, values in enumerate((self.tensor, self._floor)[: len(model.inputs)]):
            request.set_input_tensor(index, load_openvino().Tensor(values, shared_memory=True))
        return request

    def run(self) -> Outputs:
        self._floor[0] = _BELOW_ROUNDING * self.floor
        try:
            outputs = self.request.infer(share_outputs=True)
        except RuntimeError as error:
            raise EdgeAttnError(f"OpenVINO could not run the model: {error}\nUse device onnxruntime.") from error
        return {name: outputs[name] for name in self.wanted}

    def layer_times(self, runs: int) -> dict[str, float]:
        backend, self._floor[0] = self._backend, self.floor
        request = self.request_of(backend.load({**settings(backend.compiled.floats), "PERF_COUNT": True}))
        for _ in range(runs):
            request.infer()
        # OpenVINO averages over the runs. Layers that it fused into others have no time.
        times = {layer.node_name: 1000 * layer.real_time.total_seconds() for layer in request.profiling_info}
        return {name: time for name, time in times.items() if time}

    def close(self) -> None:
        self.requests.clear()
        self.request = None
