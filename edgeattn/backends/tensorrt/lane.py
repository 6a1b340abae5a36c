"""One call at a time through an engine: pinned buffers, and one CUDA graph for upload, engine and download."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np

from edgeattn.backends.cuda.driver import CudaError, Gpu, Stream
from edgeattn.backends.lanes import Lane, Outputs
from edgeattn.backends.tensorrt.engine import DTYPES, Engine
from edgeattn.backends.tensorrt.gpu_letterbox import GpuLetterbox
from edgeattn.core.description.layouts import REMEDY, check_output, input_shape
from edgeattn.core.description.metadata import ModelInfo
from edgeattn.core.errors import EdgeAttnError
from edgeattn.core.frames import GpuFrame
from edgeattn.core.letterbox import Placement

_CAPTURE_TRIES = 3
"""Another thread spoils a capture by waiting for the whole device, which need not happen again."""


class TensorRtLane(Lane):
    """An execution context with a stream and buffers of its own. It is made inside `Gpu.exclusive`."""

    def __init__(self, label: str, info: ModelInfo, engine: Engine, gpu: Gpu, capture: bool) -> None:
        self._engine, self._gpu = engine, gpu
        self._stream = Stream(gpu)
        self._letterbox = GpuLetterbox(engine.trt, gpu, info, engine.inputs[0].dtype)
        self._filled_on_gpu: set[int] = set()
        self._graphs: dict[bool, Callable[[], None]] = {}
        self._stopwatch: Callable[[Callable[[], None]], float] | None = None
        try:
            self._allocate(label, info)
            self._warm_up()
            engine.save_kernels()
            self.captured = capture and any(self._capture() for _ in range(_CAPTURE_TRIES))
        except BaseException:
            self.close()
            raise

    def _allocate(self, label: str, info: ModelInfo) -> None:
        engine, image = self._engine, self._engine.inputs[0]
        super().__init__(info, self._gpu.pinned_array(input_shape(label, info, image), image.dtype))
        self._context = engine.new_context(self.tensor.shape)
        self._input = self._stream.device_memory(self.tensor.nbytes)
        self._addresses = {image.name: self._input}
        shapes = {}
        for tensor in engine.outputs:
            shapes[tensor.name] = shape = tuple(self._context.get_tensor_shape(tensor.name))
            if min(shape, default=0) <= 0 or tensor.dtype not in DTYPES.values():
                raise EdgeAttnError(f"{label} gives {tensor}, which has no fixed size or plain layout. {REMEDY}")
            size = int(np.prod(shape)) * np.dtype(tensor.dtype).itemsize
            self._addresses[tensor.name] = self._stream.device_memory(size)
        check_output(label, info, shapes.get(info.output, ()))
        wanted = (tensor for tensor in engine.outputs if tensor.name in self.wanted)
        self._results = {tensor.name: self._gpu.pinned_array(shapes[tensor.name], tensor.dtype) for tensor in wanted}

    def _download(self) -> None:
        for name, result in self._results.items():
            self._stream.download(result, self._addresses[name])

    def _enqueue(self, copies: bool) -> None:
        if copies:
            self._stream.upload(self._input, self.tensor)
        self._engine.enqueue(self._context, self._addresses, self._stream)
        if copies:
            self._download()

    def _warm_up(self) -> None:
        """A context's first run loads kernels and allocates, neither of which can be captured."""
        self._enqueue(copies=True)
        self._stream.synchronize()

    def _capture(self) -> bool:
        """Make the graphs with and without the copies."""
        context, stream = self._context, self._stream
        if hasattr(context, "is_stream_capturable") and not context.is_stream_capturable(int(stream.handle)):
            return False
        for copies in True, False:
            if not (graph := stream.capture(partial(self._enqueue, copies))):
                break
            self._graphs[copies] = graph
        else:
            return True
        # The failed enqueue may have left the context half way through, so it goes, with any graph that used it.
        self._graphs.clear()
        self._context = context = None
        self._context = self._engine.new_context(self.tensor.shape)
        self._warm_up()
        return False

    def drop_graphs(self) -> None:
        """Run with plain enqueues from now on."""
        self._graphs.clear()
        self.captured = False

    def _launch(self, copies: bool) -> None:
        graph = self._graphs.get(copies)
        if graph:
            graph()
        else:
            self._enqueue(copies)

    def put(self, slot: int, frame: np.ndarray | GpuFrame) -> Placement:
        self._filled_on_gpu.discard(slot)
        if isinstance(frame, GpuFrame) and self.info.channels == 3:  # The GPU letterbox gives no grey.
            with self._gpu.current():
                if placement := self._letterbox(frame, self._input + slot * self.tensor[0].nbytes):
                    self._filled_on_gpu.add(slot)
                    return placement
        return super().put(slot, frame)

    def run(self) -> Outputs:
        with self._gpu:
            if self._filled_on_gpu:
                for slot, image in enumerate(self.tensor):
                    if slot not in self._filled_on_gpu:
                        self._stream.upload(self._input + slot * image.nbytes, image)
                self._filled_on_gpu.clear()
                self._launch(copies=False)
                self._download()
            else:
                self._launch(copies=True)
            self._stream.synchronize()
        return self._results

    def gpu_seconds(self) -> dict[str, float]:
        with self._gpu.current():
            self._stopwatch = measure = self._stopwatch or self._stream.stopwatch()
            return {
                "GPU engine and copies": measure(lambda: self._launch(copies=True)),
                "GPU engine": measure(lambda: self._launch(copies=False)),
            }

    def layer_times(self, runs: int) -> dict[str, float]:
        trt = self._engine.trt
        times: defaultdict[str, float] = defaultdict(float)

        class Profiler(trt.IProfiler):  # type: ignore[name-defined]
            def report_layer_time(self, layer_name: str, ms: float) -> None:
                times[layer_name] += ms / runs

        with self._gpu.exclusive():
            self._profiler = self._context.profiler = Profiler()
            self._context.enqueue_emits_profile = True
            for _ in range(runs):
                self._warm_up()
            self._context.enqueue_emits_profile = False  # older releases cannot detach a profiler
            origins = self._engine.onnx_origins()
        return {f"{name} {origins.get(name, '')}".strip(): ms for name, ms in times.items()}

    def close(self) -> None:
        with self._gpu.exclusive():
            with suppress(CudaError):
                self._stream.synchronize()
            self._letterbox.close()
            self._context = None  # before the streams that it was given
            self._stream.close()
