"""Runs exported files in ONNX Runtime, exactly, and finds out which kernels it chose."""

import functools
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor

from qat_harness.errors import ExportError

_INTEGER_PREFIXES = ("QLinear", "QGemm", "MatMulInteger", "ConvInteger", "DynamicQuantizeMatMul")
_FLOAT_OPS = {"Conv", "FusedConv", "NhwcFusedConv", "ConvTranspose", "Gemm", "FusedGemm", "MatMul", "FusedMatMul"}
_FLOAT_OPS |= {"MatMulNBits", "Add", "LSTM", "GRU", "RNN"}


@functools.cache
def int8_kernels_saturate() -> bool:
    """x86 CPUs without VNNI add pairs of products in 16 bits. This compares their result with the true one."""
    x, weight = np.full((16, 64), 255, np.uint8), np.full((64, 16), 127, np.int8)
    graph = helper.make_graph(
        [helper.make_node("MatMulInteger", ["x", "weight"], ["y"])],
        "probe",
        [helper.make_tensor_value_info("x", TensorProto.UINT8, x.shape)],
        [helper.make_tensor_value_info("y", TensorProto.INT32, None)],
        [numpy_helper.from_array(weight, "weight")],
    )
    probe = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    (y,) = ort.InferenceSession(probe.SerializeToString(), providers=["CPUExecutionProvider"]).run(None, {"x": x})
    return not np.array_equal(y, x.astype(np.int64) @ weight.astype(np.int64))


class Session:
    """A file, or a serialized model, loaded on the CPU. Unless it is `portable`, kernels that saturate are avoided.

    Unless it is `optimized`, each node runs as the ONNX standard defines it.
    """

    def __init__(
        self,
        model: Path | bytes,
        threads: int | None = None,
        optimized_to: Path | None = None,
        portable: bool = False,
        optimized: bool = True,
    ) -> None:
        options = ort.SessionOptions()
        options.log_severity_level = 3
        options.intra_op_num_threads = threads or torch.get_num_threads()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # torch needs the cores in between
        if not optimized:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        elif not portable and int8_kernels_saturate():
            options.add_session_config_entry("session.x64quantprecision", "1")
        if optimized_to is not None:
            options.optimized_model_filepath = str(optimized_to)
            options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
        try:
            self.session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # its errors share no base
            raise ExportError(f"ONNX Runtime cannot load the exported model: {error}") from error
        self.inputs = [each.name for each in self.session.get_inputs()]

    @property
    def fixed_rows(self) -> int | None:
        """The first dimension of the first input, unless that is free."""
        sizes = [size for each in self.session.get_inputs()[:1] for size in each.shape[:1]]
        return sizes[0] if sizes and isinstance(sizes[0], int) else None

    def __call__(self, feeds: dict[str, Tensor]) -> list[Tensor]:
        arrays = {name: feeds[name].contiguous().numpy() for name in self.inputs}
        try:
            outputs = self.session.run(None, arrays)
        except Exception as error:
            raise ExportError(f"ONNX Runtime cannot run the exported model: {error}") from error
        return [torch.as_tensor(output) for output in outputs]


def kernels(path: Path, optimized: bool = True) -> tuple[Counter[str], Counter[str]]:
    """The integer operators that ONNX Runtime runs for a file, and the arithmetic that it runs in float."""
    with tempfile.TemporaryDirectory() as folder:
        Session(path, optimized_to=Path(folder, "optimized.onnx"), optimized=optimized)
        ops = [node.op_type for node in onnx.load(Path(folder, "optimized.onnx"), load_external_data=False).graph.node]
    return Counter(op for op in ops if op.startswith(_INTEGER_PREFIXES)), Counter(op for op in ops if op in _FLOAT_OPS)
