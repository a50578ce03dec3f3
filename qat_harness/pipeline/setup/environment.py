"""The versions and the machine that a result was measured with."""

import platform
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch

from qat_harness.kernels import in_use
from qat_harness.pipeline.config.schema import RunConfig


def runtime_versions(config: RunConfig) -> dict[str, str]:
    """Of the packages that write and run the config's exports."""
    found = {name: version(name) for name in ("onnx", "onnxruntime")}
    for extra in filter(None, (target.extra for target in config.exporters().values())):
        with suppress(PackageNotFoundError):  # a build from source may have no metadata
            found[extra] = version(extra)
    return found


def _processor() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def environment(config: RunConfig, device: torch.device) -> dict[str, Any]:
    packages = {name: version(name) for name in ("torch", "pytorch-lightning")} | runtime_versions(config)
    machine = {
        "platform": platform.platform(),
        "processor": _processor(),
        "cpu": torch.backends.cpu.get_cpu_capability(),
        "device": torch.cuda.get_device_name() if device.type == "cuda" else device.type,
        "kernels": in_use(device),
        "threads": torch.get_num_threads(),
    }
    return {"python": platform.python_version()} | packages | machine
