"""What a figure depends on. No host name and no path goes in."""

import platform
import shutil
import subprocess
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil
import torch

from linearbench.measure.machine import all_cores


def environment(seed: int, tf32: bool = False) -> dict[str, Any]:
    packages = ("linearbench", "pytest-benchmark", "llvmlite", "numpy")
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    return {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        **{package: version(package) for package in packages},
        "system": f"{platform.system()} {platform.machine()}",
        "processor": _processor(),
        "vector_extension": torch.backends.cpu.get_cpu_capability(),
        "threads": all_cores(),
        "memory_gb": round(psutil.virtual_memory().total / 1e9),
        "gpu": ", ".join(gpus) or None,
        "cuda": torch.version.cuda if gpus else None,
        "cudnn": torch.backends.cudnn.version() if gpus else None,
        "mkl": torch.backends.mkl.is_available(),
        "onednn": bool(torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled),
        "tf32": tf32,
        "float32_matmul_precision": "high" if tf32 else "highest",  # these are set by `precision.pinned`
        "reduced_precision_reduction": False,
        "seed": seed,
        "commit": _commit(),
    }


def _processor() -> str:
    # py-cpuinfo would tell the same, but takes a second.
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.is_file() else []
    facts = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    if "model name" in facts and "cpu family" in facts:
        return f"{facts['model name']} (family {facts['cpu family']}, model {facts['model']})"
    return platform.processor() or platform.machine()


def _commit() -> str | None:
    """Of the current folder's repository, which is where a user's layer lives."""
    if not shutil.which("git"):
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None
