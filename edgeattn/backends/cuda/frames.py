"""Reading an array that another library holds on the GPU: where its bytes lie, and when they are ready."""

from typing import NamedTuple

import numpy as np

from edgeattn.backends.cuda.driver import Gpu, Stream, check, require_gpu
from edgeattn.core.frames import GpuFrame, as_frame

LEGACY_STREAM = 1


class Extent(NamedTuple):
    lowest: int
    """The lowest address, which negative strides put before the frame's own."""
    size: int


def extent(frame: GpuFrame) -> Extent:
    reaches = [(side - 1) * stride for side, stride in zip(frame.shape, frame.strides, strict=True)]
    return Extent(frame.address + sum(min(reach, 0) for reach in reaches), 1 + sum(map(abs, reaches)))


def wait_until_written(gpu: Gpu, frame: GpuFrame) -> None:
    """Wait for the stream that the frame names. PyTorch and pycuda name none, and use the default stream."""
    driver = gpu.driver
    # A default stream belongs to a context, and pycuda's may not be the primary one. Pooled memory has no owner.
    failed, owner = driver.cuPointerGetAttribute(driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_CONTEXT, frame.address)
    owned = not failed and int(owner) != 0
    if owned:
        check(driver.cuCtxPushCurrent(owner))
    try:
        check(gpu.wait_for(frame.stream or LEGACY_STREAM))
    finally:
        if owned:
            driver.cuCtxPopCurrent()


def on_host(frame: np.ndarray | GpuFrame) -> np.ndarray:
    """The frame itself, or a BGR copy of one that is on a GPU."""
    if not isinstance(frame, GpuFrame):
        return frame
    gpu = require_gpu()
    lowest, size = extent(frame)
    memory = np.empty(size, np.uint8)
    with gpu.current(), Stream(gpu) as stream:
        wait_until_written(gpu, frame)
        stream.download(memory, lowest)
        stream.synchronize()
    return on_host(as_frame(np.ndarray(frame.shape, np.uint8, memory, frame.address - lowest, frame.strides)))
