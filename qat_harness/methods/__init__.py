"""Calibration methods, in the order in which they run. The table loads without torch."""

from typing import Annotated, Any, NamedTuple

from qat_harness.settings import Settings
from qat_harness.values import Limits


class Row(NamedTuple):
    method: str  # `module:Class` in this folder
    # The type and the default of the row's name, as a key under `calibration` and as a keyword of `qh.calibrate`.
    # A method with no key follows the model's own settings.
    key: tuple[Any, Any] | None = None


METHODS = {
    "smoothing": Row("smoothing:Smoothing"),
    "awq": Row("awq:Awq", (bool, False)),
    "ranges": Row("ranges.method:Ranges"),
    "gptq": Row("gptq:Gptq", (bool, False)),
    "blockwise": Row("blockwise:Blockwise", (Annotated[int, Limits(ge=0)], 0)),  # steps for each section
    "adaround": Row("adaround:AdaRound", (Annotated[int, Limits(ge=0)], 0)),  # steps for each layer
    "bias_correction": Row("bias_correction:BiasCorrection", (bool, False)),
}

_KEYS: dict[str, Any] = {name: row.key for name, row in METHODS.items() if row.key is not None}
_TYPES = {"__annotations__": {name: kind for name, (kind, _) in _KEYS.items()}}
MethodKeys: Any = type("MethodKeys", (Settings,), _TYPES | {name: default for name, (_, default) in _KEYS.items()})
