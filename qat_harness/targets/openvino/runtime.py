"""Saves and runs models in OpenVINO, on the CPU and in float32 between the integer kernels."""

import importlib
import sys
from collections import Counter
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qat_harness.errors import ExportError
from qat_harness.targets.base import Kernels
from qat_harness.targets.traced import Loaded

_TELEMETRY = "openvino_telemetry"
_LAYERS = {"Convolution", "Deconvolution", "FullyConnected", "MatMul", "RNNSeq", "RNNCell"}


@cache
def openvino() -> Any:
    """The package. On import it reports to Google Analytics, unless it finds no telemetry package."""
    if _TELEMETRY in sys.modules:
        return importlib.import_module("openvino")
    sys.modules[_TELEMETRY] = None  # type: ignore[assignment]
    try:
        return importlib.import_module("openvino")
    finally:
        del sys.modules[_TELEMETRY]


def _cause(error: Exception) -> str:
    """Its messages are a stack of places in its source, and then the reason."""
    lines = [line.strip() for line in str(error).splitlines()]
    return " ".join(line for line in lines if line and not line.startswith(("Exception from", "Check '")))[:400]


def save(onnx_graph: Path, path: Path) -> None:
    try:
        model = openvino().Core().read_model(onnx_graph)
    except Exception as error:  # its errors share no base
        raise ExportError(f"OpenVINO cannot take this model: {_cause(error)}") from error
    # Beside integer weights it would else round float activations by itself.
    model.set_rt_info("0", ["runtime_options", "DYNAMIC_QUANTIZATION_GROUP_SIZE"])
    openvino().save_model(model, path, compress_to_fp16=False)


def compiled(path: Path, threads: int | None) -> Any:
    """On a CPU that has bfloat16, its default would be to use that for all that is not integer."""
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads or torch.get_num_threads()}
    settings["ENABLE_CPU_PINNING"] = False  # torch needs the cores in between
    try:
        return openvino().Core().compile_model(path, "CPU", settings)
    except Exception as error:
        raise ExportError(f"OpenVINO cannot load the exported model: {_cause(error)}") from error


def load(path: Path, threads: int | None) -> Loaded:
    model = compiled(path, threads)
    request = model.create_infer_request()

    def run(tensors: list[Tensor]) -> list[Tensor]:
        try:
            outputs = request.infer([tensor.contiguous().numpy() for tensor in tensors], share_inputs=True)
        except Exception as error:
            raise ExportError(f"OpenVINO cannot run the exported model: {_cause(error)}") from error
        return [torch.as_tensor(output) for output in outputs.to_tuple()]

    sizes = list(model.input(0).partial_shape)[:1]
    rows = sizes[0].get_length() if sizes and sizes[0].is_static else None
    return Loaded(run, rows or 1, rows)


def kernels(path: Path) -> Kernels:
    found = Kernels(Counter(), Counter())
    for node in compiled(path, 1).get_runtime_model().get_ops():
        if (kind := node.get_rt_info()["layerType"].astype(str)) in _LAYERS:
            takes_codes = node.get_input_element_type(0).is_integral()  # its own precision may be just its weight's
            (found.integer if takes_codes else found.float)[kind] += 1
    return found
