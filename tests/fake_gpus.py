"""Makes NVML's own Python module report GPUs that are not there."""

from types import SimpleNamespace

import pynvml

GIB = 2**30


def uuid_of(index):
    return f"GPU-{index}{index}c0ffee-0000"


def install(patch, count, memory=80 * GIB, capability=(9, 0)):
    """`patch` is a `pytest.MonkeyPatch`. GPU number N is 10 N percent busy. A handle is its number."""

    def unsupported(*_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    functions = {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetCount": lambda: count,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetUUID": uuid_of,
        "nvmlDeviceGetName": lambda _: "Test GPU",
        "nvmlDeviceGetMemoryInfo": lambda _: SimpleNamespace(total=memory),
        "nvmlDeviceGetCudaComputeCapability": lambda _: capability,
        "nvmlDeviceGetMigMode": unsupported,
        "nvmlDeviceGetUtilizationRates": lambda index: SimpleNamespace(gpu=10 * index),
    }
    for name, function in functions.items():
        patch.setattr(pynvml, name, function)
    patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
