"""A section is one of a model's repeated parts, such as a transformer's layer, or a quantized layer outside them."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from torch import Tensor, nn

from qat_harness.nn.calling import Forward, call, copied, evaluating, tensors_in
from qat_harness.nn.frames import in_frame
from qat_harness.nn.simulation import runners
from qat_harness.plan import join

_CONTAINERS = nn.Sequential | nn.ModuleList | nn.ModuleDict


def _repeats_parts(module: nn.Module) -> bool:
    for container in (each for each in module.modules() if isinstance(each, _CONTAINERS)):
        kinds = Counter(type(child) for child in container.children() if len(runners(child)) > 1)
        if max(kinds.values(), default=0) > 1:
            return True
    return False


def sections(module: nn.Module, name: str = "", is_listed: bool = False) -> Iterator[str]:
    layers = runners(module)
    is_part = is_listed and not isinstance(module, nn.ModuleList | nn.ModuleDict) and not _repeats_parts(module)
    if "" in layers or (layers and is_part):
        yield name
        return
    for child_name, child in module.named_children() if layers else ():
        yield from sections(child, join(name, child_name), isinstance(module, _CONTAINERS))


@dataclass(frozen=True)
class Entry:
    """The arguments of one call of a section."""

    layer: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def kept(self) -> Self:
        """A section may change what it is given, as attention does with a cache of keys."""
        return copied(self)

    def result(self, section: nn.Module) -> Tensor | None:
        fresh = self.kept()
        return first_float(in_frame({}, section, *fresh.args, **fresh.kwargs))


@dataclass(frozen=True)
class Exit:
    layer: str
    result: Tensor | None

    def kept(self) -> Self:
        return self if self.result is None else replace(self, result=self.result.clone())


def first_float(returned: Any) -> Tensor | None:
    return next((each for each in tensors_in(returned) if each.is_floating_point()), None)


@contextmanager
def hooked(model: nn.Module, names: Collection[str], hook: Callable[..., Any], before: bool = False) -> Iterator[None]:
    """`hook` gets a section's name, and then its arguments and keywords, or else its result."""

    def entering(name: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        in_frame({}, hook, name, args, kwargs)

    def leaving(name: str, _: nn.Module, __: Any, returned: Any) -> Any:
        return in_frame({}, hook, name, returned)

    with ExitStack() as hooks:
        for name in names:
            section = model.get_submodule(name)
            if before:
                hooks.enter_context(section.register_forward_pre_hook(partial(entering, name), with_kwargs=True))
            else:
                hooks.enter_context(section.register_forward_hook(partial(leaving, name)))
        yield


def _run(model: nn.Module, batches: Iterable[Any], forward: Forward | None) -> None:
    with evaluating(model):
        for batch in batches:
            (forward or call)(model, batch)


def entries(
    names: Collection[str], model: nn.Module, batches: Iterable[Any], forward: Forward | None, visit: Callable[..., Any]
) -> None:
    with hooked(model, names, lambda *given: visit(Entry(*given)), before=True):
        _run(model, batches, forward)


def exits(
    names: Collection[str], model: nn.Module, batches: Iterable[Any], forward: Forward | None, visit: Callable[..., Any]
) -> None:
    def leaving(name: str, returned: Any) -> None:
        visit(Exit(name, first_float(returned)))

    with hooked(model, names, leaving):
        _run(model, batches, forward)
