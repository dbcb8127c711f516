"""This host's GPUs, through NVML: which of them a job may use, and how busy they are."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pynvml

from triton_shard.errors import UsageError

_VISIBLE = "CUDA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class Gpu:
    cuda_name: str  # In CUDA_VISIBLE_DEVICES.
    name: str
    memory: int
    has_bfloat16: bool
    handle: Any


class GpusUnusable(UsageError):
    """The host was given GPUs that cannot be used. Running on its CPU would bill them for nothing."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause}. See `triton-shard doctor`, or give --gpus 0 to use the CPU.")


def visible_gpus() -> list[Gpu]:
    """In CUDA's order. Raises `GpusUnusable`."""
    entries = _entries()
    if entries == []:
        return []
    try:
        pynvml.nvmlInit()
        handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
        if entries is None:
            return [gpu for index, handle in enumerate(handles) for gpu in _whole_or_parts(str(index), handle)]
        return [_find(entry, handles) for entry in entries]
    except pynvml.NVMLError as error:
        if entries:
            raise GpusUnusable(f"{_VISIBLE} is {os.environ[_VISIBLE]}, but NVIDIA's driver says: {error}") from error
        if any(Path("/dev").glob("nvidia[0-9]*")):
            raise GpusUnusable(f"this host has GPUs, but NVIDIA's driver says: {error}") from error
        return []


def device_environment(gpus: Sequence[Gpu]) -> dict[str, str]:
    """Shows a process these GPUs and no others. The numbers are NVML's, which go by the bus."""
    return {_VISIBLE: ",".join(gpu.cuda_name for gpu in gpus), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def utilisation(gpus: Sequence[Gpu]) -> list[int]:
    """In percent, of each that reports it. A MIG instance does not."""
    readings = []
    for gpu in gpus:
        with suppress(pynvml.NVMLError):
            readings.append(pynvml.nvmlDeviceGetUtilizationRates(gpu.handle).gpu)
    return readings


def _entries() -> list[str] | None:
    """As CUDA reads the variable: up to the first entry that could name no device, such as -1 or NoDevFiles."""
    if _VISIBLE not in os.environ:
        return None
    entries = []
    for entry in map(str.strip, os.environ[_VISIBLE].split(",")):
        if not (entry.isdecimal() or entry.startswith(("GPU-", "MIG-"))):
            break
        entries.append(entry)
    return list(dict.fromkeys(entries))


def _find(entry: str, handles: list[Any]) -> Gpu:
    if entry.startswith("MIG-"):
        part = pynvml.nvmlDeviceGetHandleByUUID(entry)
        return _describe(entry, part, pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(part))
    matches = [
        index
        for index, handle in enumerate(handles)
        if (int(entry) == index if entry.isdecimal() else pynvml.nvmlDeviceGetUUID(handle).startswith(entry))
    ]
    if len(matches) != 1:
        raise GpusUnusable(f"{_VISIBLE} has {entry}, which is not one of this host's {len(handles)} GPUs")
    # By number, since vLLM cannot read a UUID.
    return _describe(str(matches[0]), handles[matches[0]], handles[matches[0]])


def _whole_or_parts(cuda_name: str, handle: Any) -> list[Gpu]:
    """A GPU in MIG mode can be used only through its instances."""
    parts = []
    with suppress(pynvml.NVMLError):
        if pynvml.nvmlDeviceGetMigMode(handle)[0]:
            for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
                with suppress(pynvml.NVMLError):
                    parts.append(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, index))
    described = [_describe(pynvml.nvmlDeviceGetUUID(part), part, handle) for part in parts]
    return described or [_describe(cuda_name, handle, handle)]


def _describe(cuda_name: str, handle: Any, whole: Any) -> Gpu:
    major, _ = pynvml.nvmlDeviceGetCudaComputeCapability(whole)
    memory = pynvml.nvmlDeviceGetMemoryInfo(handle).total
    return Gpu(cuda_name, pynvml.nvmlDeviceGetName(handle), memory, major >= 8, handle)
