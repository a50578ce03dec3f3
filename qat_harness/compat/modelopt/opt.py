"""Stands in for the saving and restoring of `modelopt.torch.opt`. The files are ours, and hold only data."""

import functools
from pathlib import Path
from typing import IO, Any

import torch
from torch import nn

from qat_harness import checkpoint
from qat_harness.compat.modelopt.switches import make_switchable
from qat_harness.errors import CheckpointError
from qat_harness.files import PathLike
from qat_harness.models.libraries import library
from qat_harness.soundness import storable
from qat_harness.transform.pretrained_folders import SIDE_FILE


def save(model: nn.Module, f: PathLike | IO[bytes]) -> None:
    if hasattr(f, "write"):
        torch.save(checkpoint.snapshot(storable(model)), f)
    else:
        checkpoint.save(model, f)


def _restored(model: nn.Module, stored: Any, source: str) -> Any:
    if not isinstance(stored, dict) or stored.get("format") != checkpoint.FORMAT:
        raise CheckpointError(f"{source} was not made by this adapter. Load ModelOpt's own weights as a state dict.")
    make_switchable(checkpoint.restore(stored | {"state": model.state_dict() | stored["state"]}, model, source))
    return model


def restore(model: nn.Module, f: PathLike | IO[bytes], **_: Any) -> Any:
    """Into a fresh float model."""
    stored = torch.load(f, "cpu", weights_only=True) if hasattr(f, "read") else checkpoint.read_snapshot(f)
    return _restored(model, stored, str(getattr(f, "name", f)))


def modelopt_state(model: nn.Module) -> dict[str, Any]:
    """All but the float model's own tensors."""
    return checkpoint.additions(storable(model))


def restore_from_modelopt_state(
    model: nn.Module, modelopt_state: dict[str, Any] | None = None, modelopt_state_path: PathLike | None = None
) -> Any:
    if modelopt_state_path is not None:
        return restore(model, modelopt_state_path)
    return _restored(model, modelopt_state, "The state")


@functools.cache
def enable_huggingface_checkpointing() -> None:
    """`from_pretrained` then opens a quantized model's folder as that model. Saving needs no such call."""
    base = library("transformers").PreTrainedModel
    original = base.from_pretrained.__func__

    @functools.wraps(original)
    def from_pretrained(cls: type, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        loaded = original(cls, pretrained_model_name_or_path, *args, **kwargs)
        if (side := Path(str(pretrained_model_name_or_path), SIDE_FILE)).exists():
            restore(loaded[0] if isinstance(loaded, tuple) else loaded, side)
        return loaded

    base.from_pretrained = classmethod(from_pretrained)
