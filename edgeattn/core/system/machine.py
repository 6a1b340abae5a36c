"""What /etc, /proc and /sys say about this machine."""

import os
import platform
import re
from dataclasses import dataclass
from pathlib import Path

JETPACK_OF_L4T = {
    "32": "4",
    "34": "5.0",
    "35": "5",
    "36": "6",
    "36.2": "6.0",
    "36.3": "6.0",
    "36.4": "6.2",
    "36.4.0": "6.1",
    "36.5": "6.2.2",
    "38": "7",
    "38.2": "7.0",
    "38.4": "7.1",
    "39": "7",
    "39.2": "7.2",
}


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(frozen=True)
class Machine:
    root: Path = Path("/")

    def read(self, path: str | Path) -> str:
        """A system file's text, or "" where it is missing or forbidden."""
        try:
            return (self.root / path).read_text(errors="replace").strip("\0\n ")
        except OSError:
            return ""

    def _find(self, pattern: str, path: str) -> str:
        match = re.search(pattern, self.read(path), re.MULTILINE)
        return ".".join(match.groups()) if match else ""

    @property
    def board(self) -> str:
        named = self.read("proc/device-tree/model") or self._find(r"^model name\s*: (.+)", "proc/cpuinfo")
        return named or platform.machine()

    @property
    def distribution(self) -> str:
        return self._find(r'^ID="?(\w+)', "etc/os-release")

    @property
    def in_container(self) -> bool:
        return (self.root / ".dockerenv").exists() or (self.root / "run/.containerenv").exists()

    @property
    def cores_off(self) -> int:
        """How many of the CPU's cores are switched off, as some of a Jetson's power modes do."""
        return self._count_cores("present") - self._count_cores("online")

    def _count_cores(self, state: str) -> int:
        spans = re.findall(r"(\d+)(?:-(\d+))?", self.read(f"sys/devices/system/cpu/{state}"))
        return sum(int(last or first) - int(first) + 1 for first, last in spans)

    @property
    def l4t(self) -> str:
        """The Jetson Linux release, such as "36.4.3"; empty on anything but a Jetson."""
        return self._find(r"R(\d+) \(release\), REVISION: ([\d.]+)", "etc/nv_tegra_release")

    @property
    def jetpack(self) -> str:
        parts = self.l4t.split(".")
        releases = (".".join(parts[:length]) for length in (3, 2, 1))
        return next((JETPACK_OF_L4T[release] for release in releases if release in JETPACK_OF_L4T), "")

    @property
    def driver(self) -> str:
        if (self.root / "usr/lib/wsl/lib/libcuda.so.1").exists():
            return "Windows' own"
        return self._find(r"^NVRM version:.*?\s(\d+\.\d+(?:\.\d+)?)\s", "proc/driver/nvidia/version")

    @property
    def has_nvidia_hardware(self) -> bool:
        return bool(self.l4t or self.driver) or any(
            self.read(device / "vendor") == "0x10de" and self.read(device / "class").startswith("0x03")
            for device in self.root.glob("sys/bus/pci/devices/*")
        )

    @property
    def power_modes(self) -> dict[int, str]:
        modes = re.findall(r"^\s*< *POWER_MODEL ID=(\d+) NAME=(\w+)", self.read("etc/nvpmodel.conf"), re.MULTILINE)
        return {int(number): name for number, name in modes}

    @property
    def power_mode(self) -> str:
        number = self._find(r"pmode:(\d+)", "var/lib/nvpmodel/status")
        return self.power_modes.get(int(number), f"mode {int(number)}") if number else ""

    @property
    def gpu_clock(self) -> str:
        """A Jetson's GPU clock, now and at most."""
        for folder in sorted(self.root.glob("sys/class/devfreq/*")):
            now, most = self.read(folder / "cur_freq"), self.read(folder / "max_freq")
            if re.search("gpu|ga10b|gv11b", folder.name) and now.isdecimal() and most.isdecimal():
                return f"{int(now) // 10**6} of {int(most) // 10**6} MHz"
        return ""

    @property
    def peak_memory(self) -> int | None:
        """The most bytes that this process has had resident."""
        kibibytes = self._find(r"^VmHWM:\s*(\d+)", "proc/self/status")
        return 1024 * int(kibibytes) if kibibytes else None
