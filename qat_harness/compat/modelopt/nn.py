"""Converting single modules, as ModelOpt's registry does."""

from typing import Any

from torch import nn

from qat_harness.compat.modelopt.switches import Switchable
from qat_harness.compat.pytorch_quantization.nn.modules import tensor_quantizer
from qat_harness.compat.pytorch_quantization.nn.modules._utils import attach_runner
from qat_harness.compat.pytorch_quantization.tensor_quant import QuantDescriptor
from qat_harness.nn.handlers import QuantizedForward
from qat_harness.nn.registry import kind_of, subclass_for

__all__ = ["QuantModuleRegistry", "TensorQuantizer"]


class _AnyQuantizer(type):
    def __instancecheck__(cls, instance: object) -> bool:
        is_base = cls is TensorQuantizer
        return (
            isinstance(instance, tensor_quantizer.TensorQuantizer | Switchable)
            if is_base
            else super().__instancecheck__(instance)
        )


class TensorQuantizer(tensor_quantizer.TensorQuantizer, metaclass=_AnyQuantizer):
    """`isinstance` also finds those that `quantize` has placed."""


class QuantModuleRegistry:
    @staticmethod
    def convert(module: Any) -> Any:
        """In place. Norms and pools get an `input_quantizer`; convs and Linear a per-channel `weight_quantizer` too."""
        kind, subclass = kind_of(module), subclass_for(module)
        if hasattr(module, "input_quantizer"):
            return module
        if kind is None or not (kind.optional or subclass) or isinstance(module, nn.Embedding):
            raise KeyError(f"{type(module).__name__} cannot be converted here. qh.quantize takes any model.")
        module.input_quantizer = TensorQuantizer()
        if subclass is None:
            QuantizedForward(module)
        else:
            module.weight_quantizer = TensorQuantizer(QuantDescriptor(axis=kind.weights(module)["weight"].output_axis))
            attach_runner(module)
            module.__class__ = subclass
        return module
