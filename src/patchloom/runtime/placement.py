"""Choosing a device without importing torch, which takes longer than a compiled graph takes to answer."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

_GPU_DRIVERS = "/proc/driver/nvidia/version", "/dev/nvidiactl", "/dev/dxg", "/dev/kfd", "C:/Windows/System32/nvcuda.dll"


def quick_device(device: str) -> str:
    if device == "cpu" or (device == "auto" and not _may_have_gpu()):
        return "cpu"
    from patchloom.devices import resolve_device

    return str(resolve_device(device))


def usable_cores() -> int:
    """One in a worker process, since its siblings have the others."""
    if (workers := sys.modules.get("multiprocessing")) and workers.parent_process():
        return 1
    return min(8, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)


def _may_have_gpu() -> bool:
    if not any(Path(driver).exists() for driver in _GPU_DRIVERS) or find_spec("torch") is None:
        return False
    from importlib.metadata import version

    return not version("torch").endswith("+cpu")
