"""Choosing a device without importing torch, which takes longer than a compiled graph takes to answer."""

from importlib.metadata import version
from pathlib import Path

_GPU_DRIVERS = "/proc/driver/nvidia/version", "/dev/nvidiactl", "/dev/dxg", "/dev/kfd", "C:/Windows/System32/nvcuda.dll"


def quick_device(device: str) -> str:
    if device == "cpu" or (device == "auto" and not _may_have_gpu()):
        return "cpu"
    from patchloom.devices import resolve_device

    return str(resolve_device(device))


def _may_have_gpu() -> bool:
    return any(Path(driver).exists() for driver in _GPU_DRIVERS) and not version("torch").endswith("+cpu")
