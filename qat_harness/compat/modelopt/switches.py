"""The core's quantizers, with ModelOpt's switches."""

from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from qat_harness.nn import quantizer as core
from qat_harness.nn.slots import slots
from qat_harness.transform.fit import fitting

Filter = str | Callable[[str], bool]


class Switchable(core.TensorQuantizer):
    @property
    def is_enabled(self) -> bool:
        return self.enabled

    def enable(self) -> None:
        self.switch(True)

    def disable(self) -> None:
        self.switch(False)


def make_switchable(model: nn.Module) -> None:
    for each in slots(model).values():
        if type(each) is core.TensorQuantizer:
            each.__class__ = Switchable


def _picked(model: nn.Module, wanted: Filter) -> Iterator[Any]:
    make_switchable(model)
    for name, each in slots(model).items():
        if wanted(name) if callable(wanted) else fnmatchcase(name, wanted):
            yield each


def disable_quantizer(model: nn.Module, wildcard_or_filter_func: Filter) -> None:
    """They keep their ranges, and stay float in a saved or exported model."""
    for each in _picked(model, wildcard_or_filter_func):
        each.disable()
    fitting(model)


def enable_quantizer(model: nn.Module, wildcard_or_filter_func: Filter) -> None:
    """One that was off during calibration needs `calibrate` again."""
    for each in _picked(model, wildcard_or_filter_func):
        each.enable()
    fitting(model)
