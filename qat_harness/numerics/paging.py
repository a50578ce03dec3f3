"""A large model's weights live in mapped files, so its copies cost no memory, and only what is in use is resident.

A *shared* weight maps a finished file. Any number of models may hold it, so none may change it before `make_writable`.
A *scratch* weight maps a nameless file of its own.
"""

import ctypes
import mmap
import sys
import tempfile
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from qat_harness.files import PathLike

LARGE = 2**30  # bytes of weights, from which a model is paged
SMALLEST = 2**16  # bytes of a tensor that is worth a mapping


class _Mapping(NamedTuple):
    folder: Path  # where its scratch copies go
    is_shared: bool


_MAPPED = WeakIdKeyDictionary()  # by storage


def _mapping(tensor: Tensor) -> _Mapping | None:
    is_plain = _MAPPED and type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu and not tensor.is_sparse
    return _MAPPED.get(tensor.untyped_storage()) if is_plain else None


def is_paged(tensor: Tensor) -> bool:
    return _mapping(tensor) is not None


def weight_bytes(model: nn.Module) -> int:
    return sum(each.nbytes for each in model.parameters() if not nn.parameter.is_lazy(each))


def is_large(model: nn.Module) -> bool:
    return weight_bytes(model) >= LARGE


def is_large_file(path: PathLike) -> bool:
    return Path(path).stat().st_size >= LARGE


def weights(model: nn.Module) -> list[nn.Parameter]:
    """Those that may be paged."""
    named = [(name, each) for name, each in model.named_parameters() if not nn.parameter.is_lazy(each)]
    return [each for name, each in named if each.ndim > 1 and each.nbytes >= SMALLEST and "log_gain" not in name]


def _drop_pages(storage: torch.UntypedStorage) -> None:
    """The file keeps their contents, and so does the system's cache while it has room."""
    start = -(-storage.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    length = (storage.data_ptr() + storage.nbytes() - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if length > 0 and hasattr(mmap, "MADV_DONTNEED"):
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)


def release(*tensors: Tensor) -> None:
    """Says that these paged tensors, or with none all, are not needed for now. They come back when they are read."""
    if torch.compiler.is_compiling() or not _MAPPED:
        return
    for storage in [each.untyped_storage() for each in tensors if is_paged(each)] if tensors else list(_MAPPED):
        _drop_pages(storage)


def return_free_memory() -> None:
    """glibc keeps what has been freed, and for each thread apart, which can come to gigabytes."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def share(tensors: Iterable[Tensor], folder: Path) -> None:
    """For tensors that map a file, and that nothing will write to."""
    for each in tensors:
        _MAPPED[each.untyped_storage()] = _Mapping(folder, is_shared=True)


def _scratch_copy(tensor: Tensor, folder: Path) -> Tensor:
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    dense = tensor.detach().permute(order).contiguous()
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder) as file:
        file.write(dense.view(-1).view(torch.uint8).numpy().data)  # a full disk is an error here, and no signal later
        file.flush()
        mapped = torch.from_file(f"/dev/fd/{file.fileno()}", shared=True, size=dense.numel(), dtype=dense.dtype)
    release(tensor)
    _MAPPED[mapped.untyped_storage()] = _Mapping(folder, is_shared=False)
    return mapped.view(dense.shape).movedim(tuple(range(tensor.ndim)), order)


def _release_own(module: nn.Module, *_: object) -> None:
    if not torch.compiler.is_compiling():
        with torch._C.DisableTorchFunction():
            release(*module.parameters(recurse=False))


def page_out(model: nn.Module, folder: Path) -> None:
    """Makes a large model's weights shared ones."""
    if not is_large(model):
        return
    for weight in (each for each in weights(model) if each.is_cpu):
        weight.data = _scratch_copy(weight, folder)
        share([weight], folder)
    for each in (*model.parameters(), *model.buffers()):
        if not is_paged(each):
            each.data = each.data.clone()  # one view of the file that it was loaded from would keep all of that mapped
    for module in model.modules():
        if any(map(is_paged, module.parameters(recurse=False))):
            module.register_forward_hook(_release_own)


def make_writable(model: nn.Module) -> None:
    for weight in model.parameters():
        if (mapping := _mapping(weight)) is not None and mapping.is_shared:
            weight.data = _scratch_copy(weight, mapping.folder)


def paged_copies(model: nn.Module, skipped: Collection[int], pages_out: bool) -> dict[int, nn.Parameter]:
    """What stands for each paged weight in a copy of the model, by its `id`."""
    found = {}
    unpaged = _Mapping(Path(tempfile.gettempdir()), False) if pages_out and is_large(model) else None
    for weight in weights(model) if _MAPPED or unpaged else ():
        if weight.is_cpu and id(weight) not in skipped and (mapping := _mapping(weight) or unpaged):
            data = weight.data if mapping.is_shared else _scratch_copy(weight, mapping.folder)
            found[id(weight)] = nn.Parameter(data, weight.requires_grad)
    return found
