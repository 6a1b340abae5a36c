"""Write, under the given folder, the system files of an AGX Orin at 30 W, which has 8 of its 12 cores on."""

import sys
from pathlib import Path

CORES, ON, CLUSTER = 12, 8, 4
CORTEX_A78AE = {
    "Features": "fp asimd atomics fphp asimdhp cpuid asimdrdm asimddp",
    "CPU implementer": "0x41",
    "CPU architecture": "8",
    "CPU variant": "0x0",
    "CPU part": "0xd42",
    "CPU revision": "1",
}

cpu = {"kernel_max": "255", "possible": f"0-{CORES - 1}", "present": f"0-{CORES - 1}", "online": f"0-{ON - 1}"}
cpu |= {f"cpu{core}/online": str(int(core < ON)) for core in range(CORES)}
for core in range(ON):  # Linux shows no topology for a core that is off, which is what trips ONNX Runtime.
    cluster = core // CLUSTER
    siblings = f"{cluster * CLUSTER}-{(cluster + 1) * CLUSTER - 1}"
    topology = {"physical_package_id": cluster, "core_siblings_list": siblings, "package_cpus_list": siblings}
    topology |= dict.fromkeys(("core_id", "core_cpus_list", "thread_siblings_list"), core)
    cpu |= {f"cpu{core}/topology/{name}": str(value) for name, value in topology.items()}
    cpu[f"cpu{core}/cpufreq/cpuinfo_max_freq"] = "1728000"

facts = "".join(f"{name}\t: {value}\n" for name, value in CORTEX_A78AE.items())
files = {f"sys/devices/system/cpu/{name}": text for name, text in cpu.items()} | {
    "proc/cpuinfo": "\n".join(f"processor\t: {core}\n{facts}" for core in range(ON)),
    "proc/device-tree/model": "NVIDIA Jetson AGX Orin Developer Kit",
    "etc/nv_tegra_release": "# R36 (release), REVISION: 4.3, BOARD: generic, EABI: aarch64",
    "etc/nvpmodel.conf": "< POWER_MODEL ID=0 NAME=MAXN >\n< POWER_MODEL ID=2 NAME=MODE_30W >",
    "var/lib/nvpmodel/status": "pmode:0002",
}
for name, text in files.items():
    path = Path(sys.argv[1], name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{text}\n")
