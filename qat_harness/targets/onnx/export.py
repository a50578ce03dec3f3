"""From a model to an ONNX file: refuse what it cannot hold, trace, and expand the placeholders."""

from pathlib import Path

import onnx_ir as ir
from torch import nn

from qat_harness.errors import UnsupportedError
from qat_harness.files import write_bytes
from qat_harness.nn.slots import quantizers
from qat_harness.targets.base import Subject
from qat_harness.targets.onnx.lowering import Lowering
from qat_harness.targets.onnx.older import use_older_opset
from qat_harness.targets.onnx.opsets import DEFAULT_OPSET, OLDEST_TRACED, refuse_if_too_old
from qat_harness.targets.onnx.target import data_file
from qat_harness.targets.onnx.trace import trace
from qat_harness.targets.tracing.attempts import require_traceable
from qat_harness.targets.tracing.eager import Eager

_LARGEST_FILE = 2**31 - 2**24  # protobuf's limit, less room for the graph


def refuse_unsupported(subject: Subject) -> None:
    model, opset = subject.model, subject.options.opset or DEFAULT_OPSET
    for name, module in model.named_modules():
        if isinstance(module, nn.LSTM) and module.proj_size:
            raise UnsupportedError(f"The LSTM {name!r} has a proj_size, which ONNX's LSTM operator lacks.")
    for quantizer in quantizers(model):
        if not quantizer.spec.integer and quantizer.codec.float_type is None:
            raise UnsupportedError(
                f"{quantizer.name} is {quantizer.spec.format}, which is simulation-only: ONNX Runtime cannot run it."
            )
        refuse_if_too_old(opset, quantizer.spec, quantizer.name)


def write(subject: Subject, lowering: type[Lowering], path: Path) -> None:
    opset = subject.options.opset or DEFAULT_OPSET
    require_traceable(subject.model)
    refuse_unsupported(subject)
    traced = trace(Eager(subject), max(opset, OLDEST_TRACED), lowering.takes_only_matrices)
    lowering(traced).run()
    stored = [each.const_value for each in traced.model.graph.initializers.values()]
    is_large = sum(tensor.nbytes for tensor in stored if tensor) > _LARGEST_FILE
    if opset < OLDEST_TRACED:
        use_older_opset(traced.model, opset)
    data_file(path).unlink(missing_ok=True)
    if is_large:
        path.parent.mkdir(parents=True, exist_ok=True)
        ir.save(traced.model, path, format="protobuf", external_data=data_file(path).name, size_threshold_bytes=1024)
    else:
        write_bytes(path, ir.to_proto(traced.model).SerializeToString())
