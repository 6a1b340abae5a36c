"""A thin layer over CUDA's driver API, always in the primary context that torch, CuPy and TensorRT also use."""

import ctypes
import gc
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from edgeattn.core.errors import EdgeAttnError

MEMINFO = Path("/proc/meminfo")
_started_in: dict[Any, int] = {}
"""The process in which each driver was initialised."""


class CudaError(EdgeAttnError):
    """A driver call failed."""


def check(result: tuple[Any, ...]) -> Any:
    """The value from a driver call, which returns its status first."""
    if result[0]:
        name = result[0].name
        remedy = "Close other GPU programs or use a smaller model" if "MEMORY" in name else "Run `edgeattn doctor`"
        raise CudaError(f"The NVIDIA driver reports {name}. {remedy}.")
    return result[1] if len(result) == 2 else result[1:]


def load_driver() -> Any:
    """The initialised driver API."""
    try:
        driver = import_module("cuda.bindings.driver")
    except ImportError as error:
        raise CudaError("NVIDIA's CUDA bindings are not installed. `edgeattn doctor` gives the command.") from error
    if _started_in.get(driver, os.getpid()) != os.getpid():
        raise forked_error()
    try:
        status = driver.cuInit(0)
    except (RuntimeError, OSError) as error:
        raise CudaError("No NVIDIA driver was found. `edgeattn doctor` says what is missing.") from error
    check(status)
    _started_in[driver] = os.getpid()
    return driver


def forked_error() -> EdgeAttnError:
    return EdgeAttnError(
        "This process was forked after its parent had started CUDA, which does not survive a fork. Make each Detector "
        "in the process that uses it, and none before forking: run gunicorn without --preload, and multiprocessing "
        'with get_context("spawn").'
    )


def _stream_waiter(driver: Any) -> Callable[[Any], tuple[Any, ...]]:
    """cuStreamSynchronize, such that other threads run meanwhile.

    JetPack 6's bindings hold Python's lock while they wait, which would stop all decoding during inference. ctypes
    lets go of it.
    """
    if driver.CUDA_VERSION >= 13000 or sys.platform != "linux":
        return driver.cuStreamSynchronize
    synchronize = ctypes.CDLL("libcuda.so.1").cuStreamSynchronize
    return lambda stream: (driver.CUresult(synchronize(ctypes.c_void_p(int(stream)))),)


class Gpu:
    def __init__(self, driver: Any, index: int) -> None:
        self.driver, self.index = driver, index
        self._device = check(driver.cuDeviceGet(index))
        self._context: Any = None
        self._exclusive = threading.RLock()
        self.wait_for = _stream_waiter(driver)
        self.name = check(driver.cuDeviceGetName(256, self._device)).split(b"\0")[0].decode()
        major, minor, integrated = (
            check(driver.cuDeviceGetAttribute(attribute, self._device))
            for attribute in (
                driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
                driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_INTEGRATED,
            )
        )
        self.compute_capability, self.integrated = (major, minor), bool(integrated)

    def __str__(self) -> str:
        return "{} (compute capability {}.{})".format(self.name, *self.compute_capability)

    @property
    def bus_id(self) -> str:
        return check(self.driver.cuDeviceGetPCIBusId(32, self._device)).split(b"\0")[0].decode()

    def current(self) -> "Gpu":
        """A `with` block in which this GPU's primary context is current. The thread's own comes back afterwards."""
        return self

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """`current`, for whatever captures, builds, loads, allocates or frees. Only one thread does so at a time.

        Those calls may wait for the whole device, which is an error while any of its streams is being captured.
        """
        with self._exclusive, self:
            yield

    def __enter__(self) -> None:
        if self._context is None:
            # Held until the process ends, as CUDA's own runtime does: TensorRT keeps state in it between engines.
            self._context = check(self.driver.cuDevicePrimaryCtxRetain(self._device))
        check(self.driver.cuCtxPushCurrent(self._context))

    def __exit__(self, *_: object) -> None:
        self.driver.cuCtxPopCurrent()

    def pinned_array(self, shape: tuple[int, ...], dtype: str) -> np.ndarray:
        """Zeroed page-locked memory, freed with its last view, so that not even a traceback can outlive it."""
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        with self.exclusive():
            address = int(check(self.driver.cuMemHostAlloc(size, 0)))
        memory: Any = (ctypes.c_uint8 * size).from_address(address)
        weakref.finalize(memory, self._free_pinned, address, os.getpid()).atexit = False
        array = np.frombuffer(memory, dtype).reshape(shape)
        array.fill(0)
        return array

    def _free_pinned(self, address: int, process: int) -> None:
        if process == os.getpid():
            with suppress(CudaError), self.exclusive():
                self.driver.cuMemFreeHost(address)

    def free_memory(self) -> int:
        """Bytes that can be allocated now."""
        with self.current():
            free, _ = check(self.driver.cuMemGetInfo())
        if self.integrated and MEMINFO.exists():
            # A Jetson shares the system's memory, and the driver counts the page cache as taken.
            return max(free, 1024 * int(MEMINFO.read_text().partition("MemAvailable:")[2].split()[0]))
        return free


def require_gpu(index: int = 0) -> Gpu:
    driver = load_driver()
    count = check(driver.cuDeviceGetCount())
    if index >= count:
        raise CudaError(f"There is no GPU {index}: this machine shows {count}, numbered from 0. Choose another device.")
    return _gpu(driver, index)


def find_gpu(index: int = 0) -> Gpu | None:
    try:
        return require_gpu(index)
    except CudaError:
        return None


_gpu = cache(Gpu)


class Stream(ExitStack):
    """A CUDA stream that owns what is allocated through it. Make, use and close it with the context current."""

    def __init__(self, gpu: Gpu) -> None:
        super().__init__()
        self.driver, self._wait_for = gpu.driver, gpu.wait_for
        self._helpers: list[int] = []
        self.handle = self._new_handle()

    def _new_handle(self) -> Any:
        # Non-blocking, so that another library's work on the default stream neither waits for us nor spoils a capture.
        driver = self.driver
        return self._own(
            driver.cuStreamCreate(int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)), driver.cuStreamDestroy
        )

    def helpers(self, count: int) -> list[int]:
        """Further streams, for work that branches off this one and joins it again."""
        while len(self._helpers) < count:
            self._helpers.append(int(self._new_handle()))
        return self._helpers[:count]

    def _own(self, result: tuple[Any, ...], destroy: Callable[[Any], Any]) -> Any:
        handle = check(result)
        self.callback(destroy, handle)
        return handle

    def device_memory(self, size: int) -> int:
        return int(self._own(self.driver.cuMemAlloc(size), self.driver.cuMemFree))

    def upload(self, address: int, array: np.ndarray) -> None:
        check(self.driver.cuMemcpyHtoDAsync(address, array.ctypes.data, array.nbytes, self.handle))

    def download(self, array: np.ndarray, address: int) -> None:
        check(self.driver.cuMemcpyDtoHAsync(array.ctypes.data, address, array.nbytes, self.handle))

    def copy_rows(self, target: int, target_pitch: int, source: int, source_pitch: int, width: int, rows: int) -> None:
        copy = self.driver.CUDA_MEMCPY2D()
        copy.srcMemoryType = copy.dstMemoryType = self.driver.CUmemorytype.CU_MEMORYTYPE_UNIFIED
        copy.srcDevice, copy.srcPitch, copy.dstDevice, copy.dstPitch = source, source_pitch, target, target_pitch
        copy.WidthInBytes, copy.Height = width, rows
        check(self.driver.cuMemcpy2DAsync(copy, self.handle))

    def synchronize(self) -> None:
        check(self._wait_for(self.handle))

    def capture(self, enqueue: Callable[[], None]) -> Callable[[], None] | None:
        """A function that replays as one CUDA graph what `enqueue` enqueues, or None if that cannot be captured."""
        driver, handle = self.driver, self.handle
        with ExitStack() as cleanup:
            if gc.isenabled():  # A collection could free another library's GPU memory, on this thread.
                gc.disable()
                cleanup.callback(gc.enable)
            # In the global mode, any other thread that allocated memory meanwhile would fail, and fail the capture.
            check(driver.cuStreamBeginCapture(handle, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL))
            try:
                enqueue()
            except EdgeAttnError:
                return None
            finally:
                failed, graph = driver.cuStreamEndCapture(handle)
                if not failed:
                    cleanup.callback(driver.cuGraphDestroy, graph)
            if failed:
                return None
            made = driver.cuGraphInstantiate(graph, 0)
        if made[0]:
            return None
        executable = self._own(made, driver.cuGraphExecDestroy)
        return lambda: check(driver.cuGraphLaunch(executable, handle))

    def stopwatch(self) -> Callable[[Callable[[], None]], float]:
        """A function that runs what it is passed and returns the seconds that the GPU spent on it."""
        driver = self.driver
        start, end = (self._own(driver.cuEventCreate(0), driver.cuEventDestroy) for _ in range(2))

        def measure(enqueue: Callable[[], None]) -> float:
            check(driver.cuEventRecord(start, self.handle))
            enqueue()
            check(driver.cuEventRecord(end, self.handle))
            self.synchronize()
            return check(driver.cuEventElapsedTime(start, end)) / 1000

        return measure
