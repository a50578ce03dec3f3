"""Which settings key a stage. Every key of the config keys every stage, unless it is named here or is incidental."""

from typing import Any

from qat_harness.pipeline.config.schema import RunConfig
from qat_harness.results import flatten, is_incidental

# The only stages that read a key, or a section. The longest name wins. Later stages see the effect in their inputs.
_READ_ONLY_BY: dict[str, tuple[str, ...]] = {
    "train": ("float",),
    "sparsity": ("sparse",),  # the control is given the recipes that it repeats
    "qat": ("qat",),
    "trainer": ("float", "sparse", "control", "qat"),
    "quant": ("sensitivity", "max_drop", "ptq"),  # the statistics are given the tensors to observe
    "calibration": ("max_drop", "ptq"),
    "calibration.batches": ("statistics", "sensitivity", "max_drop", "ptq", "qat"),
    "calibration.max_drop": ("max_drop",),
    "export": ("max_drop",),
    "deploy": ("max_drop", "trial_export", "float_export"),
    "sensitivity": ("sensitivity",),
    # These say what to do with the table.
    "sensitivity.enabled": (),
    "sensitivity.average_bits": (),
    # The workbench's context holds what these come to.
    "model.checkpoint": (),
    "trainer.accelerator": (),
    "trainer.channels_last": (),
}


def _reads(stage: str, key: str) -> bool:
    name = key
    while name and name not in _READ_ONLY_BY:
        name = name.rpartition(".")[0]
    return not is_incidental(key) and (not name or stage in _READ_ONLY_BY[name])


def stage_settings(config: RunConfig, stage: str) -> dict[str, Any]:
    return {key: value for key, value in flatten(config.plain()).items() if _reads(stage, key)}
