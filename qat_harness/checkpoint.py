"""The model file: a Plan, mask records and tensors. It holds no code, and loads with `weights_only=True`."""

import io
import json
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qat_harness.errors import CheckpointError, ConfigError
from qat_harness.files import PathLike, replacing
from qat_harness.integer.convert import Packed, install, packed_weights
from qat_harness.integer.weight import TENSORS, PackedWeight, Packing
from qat_harness.models.huggingface import from_folder
from qat_harness.models.recipe import Recipe, rebuild, recipe_of
from qat_harness.nn.adapters import is_lora, merged
from qat_harness.nn.calling import tensors_in
from qat_harness.nn.names import lineage
from qat_harness.nn.quantizer import UNNAMED
from qat_harness.nn.slots import slots
from qat_harness.numerics import paging
from qat_harness.numerics.shards import is_sharded, unsharded
from qat_harness.plan import SITE_HOLDER, VERSION, MaskPlan, Plan, join
from qat_harness.soundness import storable
from qat_harness.sparsity.masks import expect_masks, is_mask_state, mask_plans, record, serve_trainer
from qat_harness.transform.apply import apply_plan, misfit, plan_of, require_plain
from qat_harness.transform.fit import fitting
from qat_harness.transform.pretrained_folders import SIDE_FILE
from qat_harness.transform.provenance import moved_site
from qat_harness.transform.state_hooks import BIAS_SHIFT, METADATA_KEY

FORMAT = "qat_harness.model"
Snapshot = dict[str, Any]


def snapshot(model: nn.Module) -> Snapshot:
    """The contents of a model file. Its tensors are on the CPU, and tied ones stay one.

    They are copies, unless the model is large: that one must not change while the snapshot is in use.
    """
    is_large = paging.is_large(model)
    copies: dict[int, Tensor] = {}
    state = {}
    for key, value in model.state_dict(keep_vars=True).items():
        if isinstance(value, Tensor) and id(value) not in copies:
            owns_storage = is_large and value.nbytes == value.untyped_storage().nbytes()
            copies[id(value)] = value.detach().to("cpu", copy=not owns_storage)
        state[key] = copies.get(id(value), value)
    return _described(model) | {"state": state}


def _described(model: nn.Module) -> Snapshot:
    plan, recipe = plan_of(model), recipe_of(model)
    paths = {module: name for name, module in model.named_modules()}
    packed = {
        layer: {name: {"path": paths[each], "packing": each.packing.plain()} for name, each in weights.items()}
        for layer, weights in packed_weights(model).items()
    }
    described = {
        "format": FORMAT,
        "version": VERSION,
        "recipe": recipe and recipe.plain(),
        "plan": plan and plan.plain(),
        "masks": [each.plain() for each in mask_plans(model)],
        "packed": packed,
    }
    # Through JSON, equal descriptions also pickle to equal bytes.
    return json.loads(json.dumps(described))


def _state_misfit(model: nn.Module, file: Snapshot, plan: Plan | None) -> str | None:
    """Compares the float model's own tensors, the packed layers' apart."""
    skipped = {slot for quantizer in plan.quantizers for slot in quantizer.slots} if plan else set(slots(model))
    first_name = {module: name for name, module in model.named_modules()}
    aliases = {name: first_name[module] for name, module in model.named_modules(remove_duplicate=False)}

    def compared(key: str) -> bool:
        parents = lineage(key)[:-1]
        within = [join(aliases.get(name, name), child) for name, child in zip(parents, key.split("."), strict=True)]
        inside_added = skipped.intersection(within) or SITE_HOLDER in key.split(".")
        packed = any(aliases.get(name) in file["packed"] for name in parents)
        return not (inside_added or packed or is_mask_state(key) or key.endswith(BIAS_SHIFT))

    stored = {key: value for key, value in file["state"].items() if compared(key)}
    own = {key: value for key, value in model.state_dict().items() if compared(key)}
    for key in {**stored, **own}:
        if key not in own or key not in stored:
            return f"only the {'file' if key in stored else 'model'} has {key!r}"
        if isinstance(own[key], Tensor) and own[key].shape != stored[key].shape:
            return f"{key!r} is {tuple(stored[key].shape)} in the file and {tuple(own[key].shape)} in the model"
    return None


def _unpacked(stored: Snapshot) -> Packed:
    found: dict[str, PackedWeight] = {}
    for each in (each for weights in stored["packed"].values() for each in weights.values()):
        keys = {name: join(each["path"], name) for name in TENSORS}
        tensors = {name: stored["state"][key] for name, key in keys.items() if key in stored["state"]}
        found[each["path"]] = PackedWeight(Packing.parse(each["packing"]), tensors)
    return {
        layer: {name: found[each["path"]] for name, each in weights.items()}
        for layer, weights in stored["packed"].items()
    }


def versioned(state: dict[str, Any], model: nn.Module) -> dict[str, Any]:
    """`state` with the model's own module versions, which a plain dict lacks and MNASNet will not load without."""
    carrier = model.state_dict()
    carrier.clear()
    carrier.update(state)
    return carrier


def restore(stored: Snapshot, model: nn.Module, source: str = "The snapshot", same_code: bool = True) -> nn.Module:
    """Replays a snapshot on a float model, which is left untouched if the two do not fit.

    Unless it is known to have the `same_code`, its forward is run to see that each site is still the same call.
    """
    if plan_of(model) is not None or (slots(model) and stored["plan"] is not None):
        raise CheckpointError(f"{source} must be loaded into a fresh float model, but this one is already quantized.")
    plan = None if stored["plan"] is None else Plan.parse(stored["plan"])
    if problem := _state_misfit(model, stored, plan) or (plan and misfit(model, plan)):
        raise CheckpointError(f"{source} was saved from another model: {problem}.")
    if plan is not None and not same_code and (moved := moved_site(model, plan)):
        raise CheckpointError(f"The model's forward has changed since {source} was saved: {moved}.")
    if stored["masks"] is None:
        expect_masks(model, stored["state"])
    for each in map(MaskPlan.parse, stored["masks"] or ()):
        record(model.get_submodule(each.layer), each)
    if plan is not None:
        apply_plan(model, plan)
    if stored["packed"]:
        model = install(model, _unpacked(stored))
    _take_over_storage(model, stored["state"])
    try:
        model.load_state_dict(versioned(stored["state"], model))
    except RuntimeError as error:
        raise CheckpointError(f"{source} was saved from another model: {error}") from None
    serve_trainer(model)
    paging.release()
    return model


def _take_over_storage(model: nn.Module, state: dict[str, Any]) -> None:
    """Readies the model's tensors for loading. A paged weight becomes the stored one, which loading then passes by."""
    for key, tensor in model.state_dict(keep_vars=True).items():
        saved = state.get(key)
        if not isinstance(saved, Tensor) or saved.shape != tensor.shape:
            continue
        if paging.is_paged(tensor) and paging.is_paged(saved):
            tensor.data = saved
        elif saved.stride() != tensor.stride() or paging.is_paged(tensor):
            # The memory format picks the kernels, and with them the last bits of the result.
            tensor.data = torch.empty_like(saved, dtype=tensor.dtype, device=tensor.device)


def read_shared(path: Path, is_checked: bool = False) -> Any:
    """`read_tensors` of a file whose tensors nothing will write to. Those of a large one are paged."""
    contents = torch.load(path, weights_only=True, mmap=True) if is_checked else read_tensors(path)
    if paging.is_large_file(path):
        paging.share(tensors_in(contents), path.parent)
    return contents


def read_tensors(path: PathLike) -> Any:
    """What `torch.save` wrote, if it is whole and holds only data. A large file is mapped."""
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if (damaged := archive.testzip()) is not None:
                    raise ValueError(f"{damaged} fails its checksum")
        is_mapped = paging.is_large_file(path) and zipfile.is_zipfile(path)
        return torch.load(path, map_location="cpu", weights_only=True, mmap=is_mapped)
    except FileNotFoundError:
        raise CheckpointError(f"There is no file {path}.") from None
    except Exception as error:  # unpickling arbitrary bytes can fail in any way
        raise CheckpointError(f"{path} is truncated, damaged, or holds more than tensors and plain data.") from error


class _Releasing(io.BufferedWriter):
    def write(self, data: Any, /) -> int:
        written = super().write(data)
        if written > paging.LARGE // 256:
            paging.release()
        return written


def write_tensors(contents: Any, path: PathLike) -> None:
    with replacing(path) as scratch, _Releasing(scratch.open("wb", buffering=0)) as file:
        try:
            torch.save(contents, file)
        except RuntimeError as error:  # torch's writer reports a full disk as a fault of its own
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def save(model: nn.Module, path: PathLike) -> None:
    """Writes the model's weights, ranges, masks and Plan. An earlier file survives a failed write.

    peft's adapters are merged. Under FSDP, call it on every rank: the first one writes.

    >>> model = qh.quantize(nn.Linear(16, 4), "int8_dynamic", torch.randn(8, 16))
    >>> qh.save(model, tmp_path / "model.pt")
    """
    with unsharded(model) as was_sharded, merged(model) as plain:
        plain = storable(plain)
        if plan_of(plain) is None and any(quantizer.name != UNNAMED for quantizer in slots(plain).values()):
            raise CheckpointError("Pass the whole model that qh.quantize was given, or save its state_dict yourself.")
        if not was_sharded or torch.distributed.get_rank() == 0:
            write_tensors(snapshot(plain), path)


def additions(model: nn.Module) -> Snapshot:
    """A snapshot without the float model's own tensors."""
    added, state = tuple(f"{slot}." for slot in slots(model)), model.state_dict()
    kept = {key: state[key].cpu() for key in state if key.startswith(added) or is_mask_state(key) or BIAS_SHIFT in key}
    return _described(model) | {"state": kept, "recipe": None}


def save_additions(model: nn.Module, path: Path) -> None:
    """Beside what `save_pretrained` has written, unless that is an adapter, or only one rank is here."""
    if not (any(map(is_lora, model.modules())) or any(map(is_sharded, model.parameters()))):
        write_tensors(additions(fitting(model)), path)


def _as_snapshot(contents: Any) -> Snapshot | None:
    """A quantized model's state dict, bare or in a Lightning checkpoint, has its Plan among torch's metadata."""
    if not isinstance(contents, dict):
        return None
    if contents.get("format") == FORMAT:
        return contents
    state = contents.get("state_dict", contents)
    found = {name: each[METADATA_KEY] for name, each in getattr(state, "_metadata", {}).items() if METADATA_KEY in each}
    if len(found) != 1:
        return None
    ((name, described),) = found.items()
    prefix = f"{name}." if name else ""
    return {
        "version": described["version"],
        "recipe": None,
        "plan": json.loads(described["plan"]),
        "masks": None,  # they are among the tensors
        "packed": {},
        "state": {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)},
    }


def read_snapshot(path: PathLike) -> Snapshot:
    stored = _as_snapshot(read_tensors(path))
    if stored is None:
        raise CheckpointError(f"{path} was not written by qh.save. For float weights, use model.checkpoint=PATH.")
    if stored["version"] > VERSION:
        raise CheckpointError(f"{path} has format version {stored['version']}, which needs a newer qat_harness.")
    return stored


def load(path: PathLike, model: nn.Module | None = None) -> Any:
    """Opens a file written by `save`, and returns the model in eval mode.

    A run's `model.pt` needs only its path if the model is of a shipped kind. Otherwise pass a fresh float `model`,
    which is changed in place. So you can also open a quantized model's saved state dict, or a Lightning checkpoint:
    pass a fresh one of whatever `quantize` was given. A folder of Hugging Face's Trainer needs only its path.

    >>> qh.save(qh.quantize(nn.Linear(16, 4), "int8_dynamic", torch.randn(8, 16)), tmp_path / "model.pt")
    >>> qh.load(tmp_path / "model.pt", nn.Linear(16, 4)).input_quantizer
    TensorQuantizer(uint8, axis=None, dynamic)
    """
    is_folder = Path(path).is_dir()
    if is_folder and not Path(path, SIDE_FILE).exists():
        raise CheckpointError(f"{path} is a folder, but not one that a quantized model's save_pretrained wrote.")
    stored = read_snapshot(Path(path, SIDE_FILE) if is_folder else path)
    try:
        if is_folder:
            loaded = from_folder(str(path))
            stored["state"] = loaded.state_dict() | stored["state"]
            if model is None and plan_of(loaded) is not None:  # by the ModelOpt adapter's `from_pretrained`
                return loaded.eval()
            model = loaded if model is None else model
        if model is None:
            if stored["recipe"] is None:
                raise CheckpointError(f"{path} holds a model of your own. Pass a fresh one: qh.load(path, model).")
            model = rebuild(Recipe.parse(stored["recipe"]))
        require_plain(model)
        return restore(stored, model, str(path), same_code=False).eval()
    except (ConfigError, KeyError) as error:
        raise CheckpointError(f"{path} cannot be loaded: {error}") from error
