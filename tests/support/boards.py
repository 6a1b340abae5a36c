"""The /etc, /proc and /sys of machines that we do not have."""

from edgeattn.core.system.machine import Machine

INA3221 = "sys/bus/i2c/drivers/ina3221/1-004{}/hwmon/hwmon{}"
DESKTOP = {
    "etc/os-release": 'NAME="Ubuntu"\nVERSION_ID="24.04"\nID=ubuntu\n',
    "proc/cpuinfo": "processor\t: 0\nmodel name\t: Some CPU @ 3.00GHz\n",
    "sys/bus/pci/devices/0000:01:00.0/vendor": "0x10de\n",
    "sys/bus/pci/devices/0000:01:00.0/class": "0x030000\n",
}


def driver(version):
    return {"proc/driver/nvidia/version": f"NVRM version: NVIDIA UNIX x86_64 Kernel Module  {version}  Tue Mar  5\n"}


def jetson(l4t="36.4.3"):
    release, revision = l4t.split(".", 1)
    return {
        "etc/nv_tegra_release": f"# R{release} (release), REVISION: {revision}, BOARD: generic, EABI: aarch64\n",
        "proc/device-tree/model": "NVIDIA Jetson Orin Nano Developer Kit\0",
        "etc/nvpmodel.conf": "# < POWER_MODEL ID=id_num NAME=mode_name >\n"
        "< POWER_MODEL ID=0 NAME=15W >\n< POWER_MODEL ID=1 NAME=25W >\n< POWER_MODEL ID=2 NAME=MAXN_SUPER >\n",
        "var/lib/nvpmodel/status": "pmode:0001 fmode:quiet",
        "sys/class/devfreq/17000000.gpu/cur_freq": "306000000\n",
        "sys/class/devfreq/17000000.gpu/max_freq": "918000000\n",
    }


def cores(present, online):
    return {"sys/devices/system/cpu/present": f"{present}\n", "sys/devices/system/cpu/online": f"{online}\n"}


def rails(chip=0, **milliamps):
    files = {}
    for channel, (label, current) in enumerate(milliamps.items(), 1):
        values = {f"in{channel}_label": label, f"in{channel}_input": 5000, f"curr{channel}_input": current}
        files |= {f"{INA3221.format(chip, chip)}/{name}": f"{value}\n" for name, value in values.items()}
    return files


def make_machine(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return Machine(root)
