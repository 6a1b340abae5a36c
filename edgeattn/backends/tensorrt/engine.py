"""A deserialized TensorRT engine, the same from 8.5 to 11 and RTX. Use it with the GPU's context current."""

import hashlib
import json
from contextlib import suppress
from typing import Any

from edgeattn.backends.cuda.driver import Gpu, Stream
from edgeattn.backends.tensorrt.library import is_rtx, logger
from edgeattn.core.description.layouts import Tensor
from edgeattn.core.errors import EdgeAttnError
from edgeattn.core.files import cache_dir, write_atomic

DTYPES = {"FLOAT": "float32", "HALF": "float16", "UINT8": "uint8", "INT32": "int32", "INT64": "int64"}


class TensorRtError(EdgeAttnError):
    """TensorRT refused something. `reason` is the first error it logged."""

    def __init__(self, action: str, log: Any) -> None:
        self.reason = log.errors[0].strip() if log.errors else "no reason was logged"
        super().__init__(f"TensorRT could not {action}: {self.reason}\n`edgeattn doctor` checks this installation.")


class Engine:
    def __init__(self, trt: Any, gpu: Gpu, plan: bytes | memoryview, dla_core: int | None = None) -> None:
        self.trt, self._log = trt, logger(trt)
        self._rtx_config: Any = None
        self._rtx_cache: Any = None
        try:
            self._runtime = trt.Runtime(self._log)
        except TypeError as error:  # how its bindings report a null pointer
            raise TensorRtError("start", self._log) from error
        if hasattr(trt, "init_libnvinfer_plugins"):  # 8.5 runs instance normalisation as a plugin
            trt.init_libnvinfer_plugins(self._log, "")
        if dla_core is not None:
            if dla_core >= self._runtime.num_DLA_cores:
                raise EdgeAttnError(
                    f"This engine was built for DLA core {dla_core}, but TensorRT {trt.__version__} finds "
                    f"{self._runtime.num_DLA_cores} DLA cores on {gpu.name}. Build it again here, for the GPU."
                )
            self._runtime.DLA_core = dla_core
        engine = self._runtime.deserialize_cuda_engine(plan)
        if engine is None:
            raise TensorRtError("load the engine", self._log)
        self._engine, self.name = engine, engine.name
        self._aux_streams = getattr(engine, "num_aux_streams", 0)  # 8.5 has none
        self.inputs: list[Tensor] = []
        self.outputs: list[Tensor] = []
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            # The lean runtime cannot tell the format, which is linear unless the engine's builder asked otherwise.
            linear = not hasattr(trt, "TensorFormat") or engine.get_tensor_format(name) == trt.TensorFormat.LINEAR
            dtype = DTYPES.get(engine.get_tensor_dtype(name).name, "other") if linear else "packed"
            shape = tuple(side if side >= 0 else None for side in engine.get_tensor_shape(name))
            is_input = engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT
            (self.inputs if is_input else self.outputs).append(Tensor(name, dtype, shape))
        if is_rtx(trt):
            self._open_rtx_cache(plan, gpu)

    def _open_rtx_cache(self, plan: bytes | memoryview, gpu: Gpu) -> None:
        """TensorRT-RTX compiles its kernels at every load, unless it is given them."""
        key = hashlib.sha256(plan)
        key.update(f"{self.trt.__version__} {gpu}".encode())
        self._rtx_file = cache_dir("rtx-kernels") / key.hexdigest()[:32]
        config = self._engine.create_runtime_config()
        cache = config.create_runtime_cache()
        self._rtx_cached = False
        with suppress(OSError):
            self._rtx_cached = cache.deserialize(self._rtx_file.read_bytes())
        config.set_runtime_cache(cache)
        self._rtx_config, self._rtx_cache = config, cache

    def save_kernels(self) -> None:
        """Call after a first run. A cache that cannot be written only costs time."""
        if self._rtx_cache is not None and not self._rtx_cached:
            self._rtx_cached = True
            kernels = self._rtx_cache.serialize()
            if kernels is not None:
                with suppress(EdgeAttnError):
                    write_atomic(self._rtx_file, bytes(memoryview(kernels)))

    @property
    def context_bytes(self) -> int:
        engine = self._engine
        return engine.device_memory_size_v2 if hasattr(engine, "device_memory_size_v2") else engine.device_memory_size

    def smallest_batch(self) -> int:
        return max(1, self._engine.get_tensor_profile_shape(self.inputs[0].name, 0)[0][0])

    def layers(self) -> list[Any]:
        """The inspector's entry for each layer: only a name, unless the engine was built with detailed profiling."""
        text = self._engine.create_engine_inspector().get_engine_information(self.trt.LayerInformationFormat.JSON)
        return json.loads(text, strict=False)["Layers"]

    def onnx_origins(self) -> dict[str, str]:
        """Layer name to the ONNX nodes it was fused from, if the engine was built with detailed profiling."""
        with suppress(ValueError, KeyError, TypeError):
            return {layer["Name"]: layer["Metadata"] for layer in self.layers()}
        return {}

    def new_context(self, input_shape: tuple[int, ...]) -> Any:
        log = logger(self.trt)
        context = self._engine.create_execution_context(*([] if self._rtx_config is None else [self._rtx_config]))
        if context is None:
            raise TensorRtError("make an execution context", log)
        image = self.inputs[0]
        if None in image.shape and not context.set_input_shape(image.name, input_shape):
            raise TensorRtError(f"take an input of {list(input_shape)}", log)
        return context

    def enqueue(self, context: Any, addresses: dict[str, int], stream: Stream) -> None:
        self._log.errors.clear()
        if self._aux_streams:
            # TensorRT's own are blocking: while they are captured, all work on the default stream fails, in any thread.
            context.set_aux_streams(stream.helpers(self._aux_streams))
        bound = all(context.set_tensor_address(name, address) for name, address in addresses.items())
        if not bound or not context.execute_async_v3(int(stream.handle)):
            raise TensorRtError("run the engine", self._log)

    def close(self) -> None:
        """Drop every context first: TensorRT's objects must go in the reverse of the order they were made."""
        self._rtx_config = None
        self._rtx_cache = None
        self._engine = None
        self._runtime = None
