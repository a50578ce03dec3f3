"""The mixins that give a layer its quantizers, under pytorch-quantization's names."""

import inspect
from typing import Any

from torch import Tensor, nn

from qat_harness.compat.pytorch_quantization.nn.modules.tensor_quantizer import TensorQuantizer
from qat_harness.compat.pytorch_quantization.tensor_quant import QUANT_DESC_8BIT_PER_TENSOR, QuantDescriptor
from qat_harness.nn.registry import kind_of
from qat_harness.nn.simulation import Simulation


def _checked(value: Any) -> QuantDescriptor:
    if not isinstance(value, QuantDescriptor):
        raise ValueError(f"{value!r} is not an instance of QuantDescriptor!")
    return value


def _quantizer(desc: QuantDescriptor) -> TensorQuantizer:
    if not _checked(desc).fake_quant:
        raise ValueError("Only fake quantization is supported!")
    return TensorQuantizer(desc)


def _take_modelopt_keys(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """ModelOpt writes `input_quantizer` where pytorch-quantization writes `_input_quantizer`."""
    for key in [key for key in state if key.startswith((f"{prefix}input_quantizer.", f"{prefix}weight_quantizer."))]:
        state[f"{prefix}_{key.removeprefix(prefix)}"] = state.pop(key)


class QuantInputMixin:
    default_quant_desc_input = QUANT_DESC_8BIT_PER_TENSOR

    @classmethod
    def set_default_quant_desc_input(cls, value: QuantDescriptor) -> None:
        cls.default_quant_desc_input = _checked(value)

    def init_quantizer(self: Any, quant_desc_input: QuantDescriptor) -> None:
        self._input_quantizer = _quantizer(quant_desc_input)
        self.register_load_state_dict_pre_hook(_take_modelopt_keys)

    @property
    def input_quantizer(self: Any) -> Any:
        return self._input_quantizer


class QuantMixin(QuantInputMixin):
    default_quant_desc_weight = QUANT_DESC_8BIT_PER_TENSOR

    @classmethod
    def set_default_quant_desc_weight(cls, value: QuantDescriptor) -> None:
        cls.default_quant_desc_weight = _checked(value)

    def init_quantizer(
        self: Any,
        quant_desc_input: QuantDescriptor,
        quant_desc_weight: QuantDescriptor | None = None,
        num_layers: int | None = None,
    ) -> None:
        """A script that takes this for a `QuantInputMixin` gives no weight descriptor, and gets the class's own."""
        quant_desc_weight = quant_desc_weight or self.default_quant_desc_weight
        if num_layers is None:
            QuantInputMixin.init_quantizer(self, quant_desc_input)
            self._weight_quantizer = _quantizer(quant_desc_weight)
        else:
            self._input_quantizers = nn.ModuleList(_quantizer(quant_desc_input) for _ in range(num_layers))
            self._weight_quantizers = nn.ModuleList(_quantizer(quant_desc_weight) for _ in range(num_layers))

    @property
    def weight_quantizer(self: Any) -> TensorQuantizer:
        return self._weight_quantizer


def pop_quant_desc_in_kwargs(quant_cls: Any, input_only: bool = False, **kwargs: Any) -> Any:
    roles = ("quant_desc_input",) if input_only else ("quant_desc_input", "quant_desc_weight")
    found = tuple(kwargs.pop(role, None) or getattr(quant_cls, f"default_{role}") for role in roles)
    if kwargs:
        raise TypeError(f"Unused keys: {list(kwargs)}")
    return found[0] if input_only else found


def attach_runner(layer: Any) -> None:
    """Lets the core's forward and exporters compute a conv or Linear with the quantizers that it holds."""
    kind = kind_of(layer)
    assert kind is not None
    if not hasattr(layer, "runner") or layer.runner.layer is not layer:
        layer.runner = Simulation(layer, kind.weights(layer), batch_norm=None, integer_bias=False)
    layer.weight_quantizer.bind(layer.weight, layer.runner.weights["weight"])


class WeightedLayer(QuantMixin):
    """Goes before a core layer among the bases, and adds the two descriptor arguments to torch's own."""

    def __init__(self, *args: Any, quant_desc_input: Any = None, quant_desc_weight: Any = None, **kwargs: Any) -> None:
        known = inspect.signature(super().__init__).parameters
        if "kwargs" not in known and (unused := kwargs.keys() - known.keys()):
            raise TypeError(f"Unused keys: {sorted(unused)}")
        super().__init__(*args, **kwargs)
        self.init_quantizer(
            quant_desc_input or self.default_quant_desc_input, quant_desc_weight or self.default_quant_desc_weight
        )

    def __setattr__(self, name: str, value: Any) -> None:
        """Scripts also convert a layer without `__init__`, and replace its quantizers."""
        super().__setattr__(name, value)
        if name == "_weight_quantizer" and isinstance(value, TensorQuantizer):
            attach_runner(self)


class InputLayer(QuantInputMixin):
    """Goes before a torch layer among the bases, and quantizes its input."""

    def __init__(self, *args: Any, quant_desc_input: Any = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.init_quantizer(quant_desc_input or self.default_quant_desc_input)

    def forward(self, input: Tensor) -> Any:
        return super().forward(self.input_quantizer(input))  # type: ignore[misc]
