"""`cuda.bindings.driver` without a GPU.

Work on a stream happens only when something waits for it, so a missing wait gives stale data. Device addresses are
not host addresses. Misuse that a real driver might forgive, or punish only sometimes, is recorded as a violation.
"""

import ctypes
import gc
import itertools
import threading
import time
from collections import Counter
from enum import IntEnum
from functools import wraps
from types import SimpleNamespace

import numpy as np

CUresult = IntEnum(
    "CUresult",
    {
        "CUDA_SUCCESS": 0,
        "CUDA_ERROR_OUT_OF_MEMORY": 2,
        "CUDA_ERROR_NO_DEVICE": 100,
        "CUDA_ERROR_STREAM_CAPTURE_INVALIDATED": 901,
    },
)
OK = CUresult.CUDA_SUCCESS
PRIMARY, LEGACY_STREAM = 0xC0, 1


def _enum(name, members):
    return IntEnum(name, members.split())


def host_bytes(address, size):
    return np.frombuffer((ctypes.c_uint8 * size).from_address(address), np.uint8)


def call(method=None, *, context=True, capturable=True):
    """Count a call, and check its thread's context and any capture that it would spoil."""
    if method is None:
        return lambda method: call(method, context=context, capturable=capturable)

    @wraps(method)
    def checked(self, *args):
        with self.lock:
            self.calls[method.__name__] += 1
            self.require(self.calls["cuInit"], f"{method.__name__} before cuInit")
            if context:
                self.require_context(method.__name__)
            if not capturable:
                self.require_no_capture(method.__name__)
            return method(self, *args)

    return checked


class Driver:
    CUdevice_attribute = _enum(
        "CUdevice_attribute",
        "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR "
        "CU_DEVICE_ATTRIBUTE_INTEGRATED",
    )
    CUstream_flags = _enum("CUstream_flags", "CU_STREAM_NON_BLOCKING")
    CUstreamCaptureMode = _enum("CUstreamCaptureMode", "CU_STREAM_CAPTURE_MODE_THREAD_LOCAL")
    CUmemorytype = _enum("CUmemorytype", "CU_MEMORYTYPE_UNIFIED")
    CUpointer_attribute = _enum("CUpointer_attribute", "CU_POINTER_ATTRIBUTE_CONTEXT")
    CUDA_MEMCPY2D, CUDA_VERSION, CUresult = SimpleNamespace, 13000, CUresult

    def __init__(self):
        self.gpu_name, self.capability, self.integrated = "Stand-in GPU", (8, 6), False
        self.gpus, self.memory, self.cuda_version = 1, 8 << 30, 12060
        self.calls, self.violations, self.lock = Counter(), [], threading.RLock()
        self.device, self.pinned, self.events, self.graphs, self.executables = {}, {}, {}, {}, {}
        self.streams = {LEGACY_STREAM: self._new_stream()}
        self.foreign, self.tensorrt_objects = {LEGACY_STREAM}, Counter()
        self._handles, self._thread = itertools.count(1 << 60, 1 << 36), threading.local()

    def require(self, condition, message):
        if not condition:
            self.violations.append(message)
            raise AssertionError(message)

    @property
    def contexts(self):
        """This thread's stack of contexts."""
        return self._thread.__dict__.setdefault("contexts", [])

    def require_context(self, action):
        self.require(self.contexts[-1:] == [PRIMARY], f"{action} without the primary context")

    def require_no_capture(self, action):
        """For calls that may wait for the whole device, which no thread may do during a capture."""
        self.require(not any(stream.capturer for stream in list(self.streams.values())), f"{action} during a capture")

    def synchronize_device(self):
        """What `torch.cuda.synchronize()` does to captures, from any thread. False if it fails."""
        captures = [stream for stream in list(self.streams.values()) if stream.capturer]
        for stream in captures:
            stream.spoiled = True
        return not captures

    def leaks(self):
        kinds = ("device", "pinned", "events", "graphs", "executables", "streams")
        held = Counter({kind: len(getattr(self, kind).keys() - self.foreign) for kind in kinds})
        return held + self.tensorrt_objects + Counter(contexts=len(self.contexts))

    def device_bytes(self, address, size):
        return self._inside(self.device, address, size, "device")

    def _inside(self, blocks, address, size, kind):
        start = max((start for start in blocks if start <= address), default=None)
        inside = start is not None and address + size <= start + len(blocks[start])
        self.require(inside, f"{size} bytes at {address:#x} are not all {kind} memory")
        return blocks[start][address - start : address - start + size]

    def _new_stream(self):
        return SimpleNamespace(pending=[], captured=None, capturer=None, spoiled=False)

    def _add(self, table, value):
        handle = next(self._handles)
        table[handle] = value
        return OK, handle

    def _remove(self, table, handle):
        self.require(table.pop(handle, None) is not None, f"{handle:#x} is freed twice, or by the wrong call")
        return (OK,)

    def stream(self, handle):
        self.require(handle in self.streams, f"{handle} is not a stream")
        return self.streams[handle]

    def enqueue(self, handle, work):
        stream = self.stream(handle)
        (stream.pending if stream.captured is None else stream.captured).append(work)
        return (OK,)

    def to_gpu(self, memory, view=lambda array: array, own_stream=False):
        """Another library's array, still being written on its stream: `view` of a copy of contiguous `memory`."""
        _, start = self._add(self.device, np.zeros(memory.nbytes, np.uint8))
        stream = self._add(self.streams, self._new_stream())[1] if own_stream else LEGACY_STREAM
        self.foreign |= {start, stream}
        self.enqueue(stream, lambda: np.copyto(self.device[start], memory.reshape(-1).view(np.uint8)))
        seen = view(memory)
        interface = {
            "shape": seen.shape,
            "typestr": seen.dtype.str,
            "data": (start + seen.ctypes.data - memory.ctypes.data, False),
            "strides": None if seen.flags.c_contiguous else seen.strides,
            **({"version": 3, "stream": stream} if own_stream else {"version": 2}),
        }
        return SimpleNamespace(__cuda_array_interface__=interface)

    @call(context=False)
    def cuInit(self, flags):
        return (OK if self.gpus else CUresult.CUDA_ERROR_NO_DEVICE,)

    def cuDriverGetVersion(self):
        return OK, self.cuda_version

    @call(context=False)
    def cuDeviceGetCount(self):
        return OK, self.gpus

    @call(context=False)
    def cuDeviceGet(self, index):
        self.require(index < self.gpus, "no such device")
        return OK, index

    def cuDeviceGetName(self, length, device):
        return OK, (self.gpu_name.encode() + b"\0").ljust(length, b"\xff")

    def cuDeviceGetPCIBusId(self, length, device):
        return OK, b"0000:01:00.0\0".ljust(length)

    def cuDeviceGetAttribute(self, attribute, device):
        return OK, (*self.capability, int(self.integrated))[attribute - 1]

    @call(context=False)
    def cuDevicePrimaryCtxRetain(self, device):
        return OK, PRIMARY

    @call(context=False)
    def cuCtxPushCurrent(self, context):
        self.contexts.append(context)
        return (OK,)

    @call
    def cuCtxPopCurrent(self):
        return OK, self.contexts.pop()

    @call
    def cuMemGetInfo(self):
        return OK, self.memory - sum(map(len, self.device.values())), self.memory

    @call(capturable=False)
    def cuMemAlloc(self, size):
        self.require(type(size) is int and size > 0, f"an allocation of {size!r} bytes")
        if size > self.cuMemGetInfo()[1]:
            return CUresult.CUDA_ERROR_OUT_OF_MEMORY, None
        return self._add(self.device, np.full(size, 0xFF, np.uint8))

    @call(capturable=False)
    def cuMemFree(self, address):
        return self._remove(self.device, address)

    @call(capturable=False)
    def cuMemHostAlloc(self, size, flags):
        memory = np.full(size, 0xFF, np.uint8)
        self.pinned[memory.ctypes.data] = memory
        return OK, memory.ctypes.data

    @call(capturable=False)
    def cuMemFreeHost(self, address):
        return self._remove(self.pinned, address)

    @call
    def cuPointerGetAttribute(self, attribute, address):
        self.device_bytes(address, 1)
        return OK, PRIMARY

    @call
    def cuStreamCreate(self, flags):
        self.require(flags == self.CUstream_flags.CU_STREAM_NON_BLOCKING, "a stream that the default one would block")
        return self._add(self.streams, self._new_stream())

    @call
    def cuStreamDestroy(self, handle):
        self.require(not self.stream(handle).pending, "a stream is destroyed with work that nobody waited for")
        return self._remove(self.streams, handle)

    @call
    def cuStreamSynchronize(self, handle):
        stream = self.stream(handle)
        self.require(stream.captured is None, "a stream is waited for during its capture")
        while stream.pending:
            stream.pending.pop(0)()
        return (OK,)

    def _host(self, address, size, handle):
        """A function that gives these host bytes, which a graph needs to be pinned."""
        if self.stream(handle).captured is None:
            return lambda: host_bytes(address, size)
        self._inside(self.pinned, address, size, "pinned")
        return lambda: self._inside(self.pinned, address, size, "pinned")

    @call
    def cuMemcpyHtoDAsync(self, target, source, size, handle):
        host = self._host(source, size, handle)
        return self.enqueue(handle, lambda: np.copyto(self.device_bytes(target, size), host()))

    @call
    def cuMemcpyDtoHAsync(self, target, source, size, handle):
        host = self._host(target, size, handle)
        return self.enqueue(handle, lambda: np.copyto(host(), self.device_bytes(source, size)))

    @call
    def cuMemcpy2DAsync(self, copy, handle):
        width = copy.WidthInBytes
        self.require(0 < width <= min(copy.srcPitch, copy.dstPitch), "rows wider than their pitch")

        def work():
            for row in range(copy.Height):
                source = self.device_bytes(copy.srcDevice + row * copy.srcPitch, width)
                self.device_bytes(copy.dstDevice + row * copy.dstPitch, width)[:] = source

        return self.enqueue(handle, work)

    @call
    def cuStreamBeginCapture(self, handle, mode):
        stream = self.stream(handle)
        self.require(handle != LEGACY_STREAM and stream.captured is None, "this stream cannot begin a capture")
        self.require(not gc.isenabled(), "a collection could free GPU memory during this capture")
        stream.captured, stream.capturer, stream.spoiled = [], threading.get_ident(), False
        return (OK,)

    @call
    def cuStreamEndCapture(self, handle):
        stream = self.stream(handle)
        self.require(stream.capturer == threading.get_ident(), "a capture is ended by a thread that did not begin it")
        work, stream.captured, stream.capturer = stream.captured, None, None
        return (
            (CUresult.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, None) if stream.spoiled else self._add(self.graphs, work)
        )

    @call(capturable=False)
    def cuGraphInstantiate(self, graph, flags):
        return self._add(self.executables, self.graphs[graph])

    @call
    def cuGraphDestroy(self, graph):
        return self._remove(self.graphs, graph)

    @call
    def cuGraphExecDestroy(self, executable):
        return self._remove(self.executables, executable)

    @call
    def cuGraphLaunch(self, executable, handle):
        self.stream(handle).pending += self.executables[executable]
        return (OK,)

    @call
    def cuEventCreate(self, flags):
        return self._add(self.events, [])

    @call
    def cuEventDestroy(self, event):
        return self._remove(self.events, event)

    @call
    def cuEventRecord(self, event, handle):
        self.events[event].clear()
        return self.enqueue(handle, lambda: self.events[event].append(time.perf_counter()))

    @call
    def cuEventElapsedTime(self, start, end):
        self.require(self.events[start] and self.events[end], "an event is read before it has happened")
        return OK, 1000 * (self.events[end][0] - self.events[start][0])
