"""What this computer is, to name beside speed figures."""

import platform
import subprocess
import sys
from pathlib import Path


def processor_name() -> str:
    if sys.platform == "darwin":
        name = subprocess.run(["sysctl", "-n", "machdep.cpu.brand_string"], capture_output=True, text=True).stdout
    else:
        table = Path("/proc/cpuinfo")
        lines = table.read_text().splitlines() if table.exists() else []
        name = next((line.partition(":")[2] for line in lines if line.startswith("model name")), "")
    return name.strip() or platform.processor() or platform.machine()
