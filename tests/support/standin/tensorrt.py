"""`tensorrt` without a GPU: a plan is an ONNX model, which ONNX Runtime runs on the stand-in driver's memory."""

import json
import weakref
from enum import Enum, IntEnum
from types import ModuleType, SimpleNamespace

import numpy as np
import onnx

from edgeattn.backends.ort.session import open_session

MAGIC = b"ftrt"
DataType = Enum("DataType", {"FLOAT": "float32", "HALF": "float16", "UINT8": "uint8", "INT32": "int32"})
TensorIOMode = Enum("TensorIOMode", "INPUT OUTPUT")
TensorFormat = Enum("TensorFormat", "LINEAR CHW32")


def make_plan(onnx_bytes, name, version=None, capability=None, capturable=True, dla=False, profile=None):
    """A plan that loads only under `version` and on `capability`, where given. `profile` is (min, opt, max)."""
    facts = {"version": version, "capability": capability, "capturable": capturable, "dla": dla, "profile": profile}
    model = onnx.load_from_string(onnx_bytes)
    del model.metadata_props[:]  # TensorRT keeps none
    parts = name.encode(), json.dumps(facts).encode(), model.SerializeToString()
    return MAGIC + b"".join(len(part).to_bytes(8, "little") + part for part in parts)


def _read_plan(plan):
    parts, at = [], len(MAGIC)
    for _ in range(3):
        size = int.from_bytes(plan[at : at + 8], "little")
        parts.append(plan[at + 8 : at + 8 + size])
        at += 8 + size
    return parts if plan.startswith(MAGIC) and at == len(plan) else None


class ILogger:
    Severity = IntEnum("Severity", "INTERNAL_ERROR ERROR WARNING INFO VERBOSE", start=0)
    ERROR, WARNING = Severity.ERROR, Severity.WARNING


class Tracked:
    """An object that holds GPU resources: it is made and destroyed with the context current, children first."""

    def __init__(self, trt, parent=None):
        self.trt, self.driver = trt, trt.driver
        self.driver.require_context(f"making a {type(self).__name__}")
        self.driver.require_no_capture(f"making a {type(self).__name__}")
        self.driver.tensorrt_objects[type(self).__name__] += 1
        self._parent = parent and weakref.ref(parent)

    def __del__(self):
        kind = type(self).__name__
        self.driver.tensorrt_objects[kind] -= 1
        if self._parent and not self._parent():
            self.driver.violations.append(f"a {kind} outlived what made it")
        if not self.driver.contexts and kind != "Runtime":
            self.driver.violations.append(f"a {kind} is destroyed without a context")


class Runtime(Tracked):
    def __init__(self, trt, logger):
        super().__init__(trt)
        self.logger, self.DLA_core, self.num_DLA_cores = logger, -1, trt.dla_cores

    def deserialize_cuda_engine(self, plan):
        self.driver.require_context("deserializing")
        parts = _read_plan(bytes(memoryview(plan)))
        if not parts:
            return self.logger.log(ILogger.ERROR, "Size specified in header does not match archive size")
        facts = SimpleNamespace(**json.loads(parts[1]))
        if facts.version not in (None, self.trt.__version__):
            return self.logger.log(ILogger.ERROR, "Version tag does not match")
        if facts.capability and tuple(facts.capability) != self.driver.capability:
            return self.logger.log(ILogger.ERROR, "The engine plan file is generated on an incompatible device")
        self.driver.require(facts.dla == (self.DLA_core >= 0), "a DLA core is chosen for DLA engines, before loading")
        self.trt.loaded_on.append(self.DLA_core)
        return Engine(self, parts[0].decode(), facts, parts[2])


class Engine(Tracked):
    def __init__(self, runtime, name, facts, onnx_bytes):
        super().__init__(runtime.trt, runtime)
        self.name, self.facts, self.logger = name, facts, runtime.logger
        self.session, graph = open_session(onnx_bytes, threads=1), onnx.load_from_string(onnx_bytes).graph
        self.layers, self.input = [node.name for node in graph.node], graph.input[0].name
        self._tensors = {value.name: value.type.tensor_type for value in (*graph.input, *graph.output)}
        self.num_io_tensors, self._contexts = len(self._tensors), weakref.WeakSet()
        setattr(self, "device_memory_size" if self.trt.major < 10 else "device_memory_size_v2", 16 << 20)
        if not self.trt.__version__.startswith("8.5"):
            self.num_aux_streams = 2

    def get_tensor_name(self, index):
        return list(self._tensors)[index]

    def get_tensor_mode(self, name):
        return TensorIOMode.INPUT if name == self.input else TensorIOMode.OUTPUT

    def get_tensor_format(self, name):
        return TensorFormat.LINEAR

    def get_tensor_dtype(self, name):
        return DataType(onnx.helper.tensor_dtype_to_np_dtype(self._tensors[name].elem_type).name)

    def get_tensor_shape(self, name):
        return [axis.dim_value or -1 for axis in self._tensors[name].shape.dim]

    def get_tensor_profile_shape(self, name, index):
        return self.facts.profile

    def create_engine_inspector(self):
        return SimpleNamespace(get_engine_information=lambda form: json.dumps({"Layers": self.layers}))

    def create_runtime_config(self):
        self.driver.require(self.trt.rtx, "only TensorRT-RTX has a runtime cache")
        return RuntimeConfig()

    def create_execution_context(self, config=None):
        shared_profile = self.facts.profile and self._contexts and self.trt.major < 10
        self.driver.require(not shared_profile, "two contexts share an optimisation profile")
        self.driver.require(not (self.facts.dla and self._contexts), "a second context overfills the DLA core")
        if self.trt.rtx and not (config and config.cache.kernels):
            self.trt.compilations += 1
            if config:
                config.cache.kernels = b"kernels"
        context = Context(self)
        self._contexts.add(context)
        return context


class RuntimeConfig:
    def create_runtime_cache(self):
        return RuntimeCache()

    def set_runtime_cache(self, cache):
        self.cache = cache
        return True


class RuntimeCache:
    kernels = b""

    def deserialize(self, blob):
        self.kernels = blob if blob == b"kernels" else b""
        return bool(self.kernels)

    def serialize(self):
        return memoryview(self.kernels)


class Context(Tracked):
    def __init__(self, engine):
        super().__init__(engine.trt, engine)
        self._engine, self._addresses, self._stream = weakref.proxy(engine), {}, None
        self._shape, self._warm, self._broken = engine.get_tensor_shape(engine.input), False, False
        self.profiler, self.enqueue_emits_profile, self._aux_streams = None, True, []

    def set_aux_streams(self, handles):
        self._aux_streams = [self.driver.stream(handle) and handle for handle in handles]

    def set_input_shape(self, name, shape):
        low, _, high = self._engine.facts.profile
        self._shape = list(shape)
        return all(a <= side <= b for a, side, b in zip(low, shape, high, strict=True))

    def get_tensor_shape(self, name):
        engine = self._engine
        if -1 in self._shape or -1 not in engine.get_tensor_shape(name):
            return engine.get_tensor_shape(name)
        blank = np.zeros(self._shape, engine.get_tensor_dtype(engine.input).value)
        return engine.session.run([name], {engine.input: blank})[0].shape

    def set_tensor_address(self, name, address):
        self.driver.require(type(address) is int and address % 256 == 0, f"{name} is not an aligned address")
        self._addresses[name] = address
        return True

    def execute_async_v3(self, handle):
        driver, engine = self.driver, self._engine
        driver.require_context("enqueueing")
        driver.require(len(self._addresses) == engine.num_io_tensors and -1 not in self._shape, "unbound tensors")
        driver.require(self._stream in (None, handle), "one context is used on two streams")
        driver.require(not self._broken, "a context is used after its enqueue failed")
        given, self._aux_streams = set(self._aux_streams) - {handle}, []  # They hold for one enqueue.
        driver.require(
            len(given) == getattr(engine, "num_aux_streams", 0), "TensorRT makes blocking streams of its own"
        )
        self._stream, stream = handle, driver.stream(handle)
        if stream.captured is not None and not (self._warm and engine.facts.capturable and not engine.facts.dla):
            driver.require(self._warm, "a context is captured before its first run")
            stream.spoiled = self._broken = True
            engine.logger.log(ILogger.ERROR, "operation not permitted when stream is capturing")
            return False
        self._warm = True
        self.trt.enqueues += 1
        if self.profiler and self.enqueue_emits_profile:
            for layer in engine.layers:
                self.profiler.report_layer_time(layer, 0.25)
        addresses, shape, alive = dict(self._addresses), self._shape, weakref.ref(self)

        def work():
            driver.require(alive(), "work runs after its context was destroyed")
            dtype = np.dtype(engine.get_tensor_dtype(engine.input).value)
            image = driver.device_bytes(addresses[engine.input], int(np.prod(shape)) * dtype.itemsize)
            names = [name for name in addresses if name != engine.input]
            results = engine.session.run(names, {engine.input: image.view(dtype).reshape(shape)})
            for name, result in zip(names, results, strict=True):
                driver.device_bytes(addresses[name], result.nbytes)[:] = result.reshape(-1).view(np.uint8)

        with driver.lock:
            driver.enqueue(handle, work)
        return True


class Builder:
    """Only what a graph without precision flags needs."""

    def __init__(self, trt, logger):
        self.trt = trt

    def create_network(self, flags):
        if self.trt.major < 10:
            self.trt.driver.require(flags == 1, "the ONNX parser needs an explicit batch")
        return SimpleNamespace(name="Unnamed Network 0")

    def create_builder_config(self):
        return SimpleNamespace(set_tactic_sources=lambda sources: True)

    def build_serialized_network(self, network, config):
        self.trt.driver.require_context("building")
        self.trt.driver.require_no_capture("building")
        self.trt.builds += 1
        return memoryview(make_plan(network.onnx_bytes, network.name, self.trt.__version__))


class OnnxParser:
    def __init__(self, network, logger):
        self._network = network

    def parse(self, onnx_bytes):
        onnx.checker.check_model(onnx_bytes, full_check=True)
        self._network.onnx_bytes = onnx_bytes
        return True


def make_module(driver, version, rtx):
    """The module for one release. Its counters and `dla_cores` are for tests to read and set."""
    trt = ModuleType("tensorrt_rtx" if rtx else "tensorrt")
    major = 11 if rtx else int(version.split(".")[0])
    flags = ["EXPLICIT_BATCH"] * (major < 11) + ["STRONGLY_TYPED"] * (major >= 10)
    vars(trt).update(
        __version__=version,
        driver=driver,
        rtx=rtx,
        major=major,
        dla_cores=0,
        loaded_on=[],
        builds=0,
        enqueues=0,
        compilations=0,
        ILogger=ILogger,
        IProfiler=type("IProfiler", (), {}),
        DataType=DataType,
        TensorIOMode=TensorIOMode,
        TensorFormat=TensorFormat,
        LayerInformationFormat=Enum("LayerInformationFormat", "ONELINE JSON"),
        NetworkDefinitionCreationFlag=IntEnum("NetworkDefinitionCreationFlag", flags, start=0),
        Runtime=lambda logger: Runtime(trt, logger),
        Builder=lambda logger: Builder(trt, logger),
        OnnxParser=OnnxParser,
    )
    return trt
