"""Deployment targets. Each loads without torch, so that a config is checked against its rules at once."""

import pkgutil

from qat_harness.targets.base import Target, TargetRules

# As `module:Class` in this folder. Of a run's files, the score that counts is that of the earliest one here.
TARGETS = {
    "onnxruntime": "onnxruntime:OnnxRuntime",
    "tensorrt": "tensorrt:TensorRT",
    "openvino": "openvino.target:OpenVino",
    "executorch": "executorch.target:ExecuTorch",
    "llama_cpp": "llama_cpp.target:LlamaCpp",
    "layers": "layers:Layers",
    "compressed_tensors": "compressed.target:CompressedTensors",
    "torch": "torch_integer:TorchInteger",
}
UNPLACED = "layers"  # for a model whose quantizers no Plan placed


def target_named(name: str) -> Target:
    return pkgutil.resolve_name(f"{__name__}.{TARGETS[name]}")()


def placing_targets() -> list[str]:
    """The values of `quant.target`."""
    return [name for name in TARGETS if target_named(name).rules is not None]


def rules_of(name: str) -> TargetRules:
    rules = target_named(name).rules
    assert rules is not None
    return rules


def exports() -> dict[str, Target]:
    """The values of `export`, each with the first target that writes it."""
    found: dict[str, Target] = {}
    for target in map(target_named, TARGETS):
        found.setdefault(target.export, target)
    return found


def exporter(export: str, placed_for: str) -> Target:
    """The target that writes this export of a model: the one that it was placed for, if that one can."""
    own = target_named(placed_for)
    return own if own.export == export else exports()[export]
