"""`save_pretrained`, which Hugging Face's Trainer calls, leaves a file beside the weights, for `qh.load`."""

import pkgutil
from pathlib import Path
from typing import Any

from torch import nn

SIDE_FILE = "qat_harness.pt"


class _SavePretrained:
    def __init__(self, model: Any) -> None:
        self.model = model

    def __call__(self, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
        returned = type(self.model).save_pretrained(self.model, save_directory, *args, **kwargs)
        if kwargs.get("is_main_process", True):
            pkgutil.resolve_name("qat_harness.checkpoint:save_additions")(self.model, Path(save_directory, SIDE_FILE))
        return returned


def is_pretrained(model: nn.Module) -> bool:
    return hasattr(type(model), "save_pretrained") and hasattr(getattr(model, "config", None), "model_type")


def save_additions_with(model: nn.Module) -> None:
    if is_pretrained(model):
        vars(model)["save_pretrained"] = _SavePretrained(model)
