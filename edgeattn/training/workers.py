"""Where training runs: this process's device, and the other processes under `torchrun`."""

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed

from edgeattn.core.devices import Device
from edgeattn.core.errors import EdgeAttnError
from edgeattn.core.system.machine import usable_cores

T = TypeVar("T")
PATIENCE = timedelta(hours=2)
"""How long the others wait while the first process validates."""


@dataclass(frozen=True)
class Worker:
    device: torch.device
    rank: int = 0
    count: int = 1

    def from_first(self, action: Callable[[], T]) -> T:
        """Run `action` in the first process only, and give every process its result."""
        result: list[Any] = [action() if self.rank == 0 else None]
        if self.count > 1:
            distributed.broadcast_object_list(result)
        return result[0]

    def mean(self, values: torch.Tensor) -> torch.Tensor:
        if self.count > 1:
            distributed.all_reduce(values)
        return values / self.count

    def half_type(self) -> torch.dtype | None:
        """The 16-bit type that is quick here. bfloat16 has FP32's range, which attention blocks can need."""
        if self.device.type == "cuda":
            return torch.bfloat16 if torch.cuda.get_device_capability(self.device)[0] >= 8 else torch.float16
        return torch.bfloat16 if getattr(torch.cpu, "_is_avx512_bf16_supported", bool)() else None

    def loader_threads(self) -> int:
        """None on a CPU, where the network already uses every core."""
        beside = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return 0 if self.device.type == "cpu" else min(8, max(1, usable_cores() // beside - 1))


@contextmanager
def join(device: str) -> Iterator[Worker]:
    count = int(os.environ.get("WORLD_SIZE", 1))
    chosen = _choose_device(device, count)
    if chosen.type == "cuda":
        torch.cuda.set_device(chosen)
        torch.backends.cudnn.benchmark = True
    if count == 1:
        yield Worker(chosen)
        return
    distributed.init_process_group("nccl" if chosen.type == "cuda" else "gloo", timeout=PATIENCE)
    try:
        yield Worker(chosen, distributed.get_rank(), count)
        # torchrun stops every process if one fails at exit, so none leaves until the first has saved.
        distributed.barrier()
    finally:
        gc.collect()  # The model's wrapper holds the group, whose threads must end before the interpreter does.
        distributed.destroy_process_group()


def _choose_device(device: str, processes: int) -> torch.device:
    index = Device.of(device).gpu
    if index is None or (device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if device in ("auto", "cuda"):
        index = int(os.environ.get("LOCAL_RANK", 0))
    elif processes > 1:
        raise EdgeAttnError("Under torchrun each process takes its own GPU. Choose GPUs with CUDA_VISIBLE_DEVICES.")
    if index >= torch.cuda.device_count():
        raise EdgeAttnError(
            f"PyTorch sees {torch.cuda.device_count()} GPUs, so there is no cuda:{index}. Check that PyTorch is a CUDA "
            "build, start no more processes than GPUs, or use --device cpu."
        )
    return torch.device("cuda", index)
