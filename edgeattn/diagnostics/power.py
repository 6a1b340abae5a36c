"""Power draw, from a Jetson's rails or from NVML."""

import ctypes
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from edgeattn.core.system.machine import Machine

WHOLE_BOARD = (("VIN",), ("VDD_IN",), ("VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0"))
"""The rails that add up to a whole Thor, Orin Nano or NX, and AGX Orin. The others are parts of these."""
SAMPLE_SECONDS = 0.05


class Meter(NamedTuple):
    name: str
    watts: Callable[[], float]
    """Raises OSError or ValueError when the sensor cannot be read."""


def find_meter(machine: Machine, bus_id: str | None) -> Meter | None:
    """A Jetson's rails, or else the GPU at `bus_id`; None if neither gives a reading."""
    with suppress(OSError, ValueError):
        meter = _rails(machine) or (_nvml(bus_id) if bus_id else None)
        if meter:
            meter.watts()
        return meter
    return None


@contextmanager
def sampling(meter: Meter | None) -> Iterator[list[float]]:
    """Gives a list that fills with readings in watts while the block runs."""
    samples: list[float] = []
    done = threading.Event()

    def sample() -> None:
        while meter and not done.wait(SAMPLE_SECONDS):
            with suppress(OSError, ValueError):
                samples.append(meter.watts())

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()


def _rails(machine: Machine) -> Meter | None:
    rails = {}
    for label in machine.root.glob("sys/bus/i2c/drivers/ina3221/*/hwmon/hwmon*/in[1-3]_label"):
        millivolts, milliamps = (label.with_name(f"{kind}{label.name[2]}_input") for kind in ("in", "curr"))
        rails[machine.read(label)] = partial(_watts, millivolts, milliamps)
    for microwatts in machine.root.glob("sys/bus/i2c/drivers/ina238/*/hwmon/hwmon*/power1_input"):
        rails["VIN"] = partial(_watts, microwatts)
    names = next((names for names in WHOLE_BOARD if set(names) <= set(rails)), None)
    return Meter(f"board: {' + '.join(names)}", lambda: sum(rails[name]() for name in names)) if names else None


def _watts(*factors: Path) -> float:
    """The files' values multiply to microwatts."""
    watts = 1e-6
    for factor in factors:
        watts *= int(factor.read_text())
    return watts


def _nvml(bus_id: str) -> Meter | None:
    library, device = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_void_p()  # it comes with the driver
    if library.nvmlInit_v2() or library.nvmlDeviceGetHandleByPciBusId_v2(bus_id.encode(), ctypes.pointer(device)):
        return None

    def watts() -> float:
        milliwatts = ctypes.c_uint()
        if library.nvmlDeviceGetPowerUsage(device, ctypes.pointer(milliwatts)):
            raise OSError("NVML gives no power reading")
        return milliwatts.value / 1000

    return Meter("GPU: NVML", watts)
