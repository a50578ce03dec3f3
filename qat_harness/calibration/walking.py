"""Walks any model from stop to stop, beside its float twin, at a cost that is linear in its depth.

The model's code is never cut up: each batch's forward pass runs once, in a thread of its own, and waits at each stop
until that is done with. Only one thread runs at a time, and all that is held is what the waiting passes hold.
"""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Generator, Iterable
from contextlib import ExitStack, closing
from functools import partial
from queue import SimpleQueue
from typing import Any, Protocol, Self, TypeVar

import torch
from torch import Tensor, nn

from qat_harness.nn.calling import Forward, copied, device_of, tensors_in
from qat_harness.nn.simulation import runners
from qat_harness.nn.slots import bypassed, slots
from qat_harness.numerics.paging import release, return_free_memory
from qat_harness.transform.apply import plan_of

_MOST_THREADS = 1024  # each pass keeps its own pool of OpenMP threads


class Stop(Protocol):
    @property
    def layer(self) -> str: ...

    def kept(self) -> Self:
        """With copies of what the model may go on to overwrite."""


Own = TypeVar("Own", bound=Stop)
Exact = TypeVar("Exact", bound=Stop)
Watch = Callable[[nn.Module, Iterable[Any], Forward | None, Callable[[Own], object]], None]  # runs, and visits stops
_Reused = dict[str, dict[str, tuple[Tensor, Tensor]]]  # by layer, so that all passes quantize a weight once


class _Abandoned(BaseException):
    """Ends a pass, through any `except Exception` in the model."""


def _replica(model: nn.Module, reused: _Reused | None) -> nn.Module:
    """Shares the model's tensors and quantizers, but not what its forward may keep on `self` between two layers."""
    replica = copied(model, [*model.parameters(), *model.buffers(), *slots(model).values(), plan_of(model)])
    for name, runner in runners(replica).items():
        runner.reused = None if reused is None else reused[name]
    return replica


class _Pass:
    """One batch's forward pass, which waits at each stop that is among the `stops` at that time."""

    def __init__(self, run: Callable[[Any], None], device: torch.device, stops: Collection[str], threads: int) -> None:
        self.stops = stops
        self.waiting: Any = None
        self._go_on, self._reached = SimpleQueue[bool](), SimpleQueue[Stop | BaseException | None]()
        kind = device.type
        autocast = torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
        self._thread = threading.Thread(target=self._run, args=(run, autocast, threads), daemon=True)
        self._thread.start()

    def _wait(self) -> None:
        if not self._go_on.get():
            raise _Abandoned

    def _visit(self, stop: Stop) -> None:
        if stop.layer in self.stops:
            self._reached.put(stop)
            self._wait()

    def _run(self, run: Callable[[Any], None], autocast: torch.autocast, threads: int) -> None:
        try:
            self._wait()
            if threads != torch.get_num_threads():
                torch.set_num_threads(threads)
            with autocast:
                run(self._visit)
            self._reached.put(None)
        except BaseException as error:
            self._reached.put(error)

    def advance(self) -> None:
        """Runs it to its next stop, or to its end."""
        self.waiting = None
        self._go_on.put(True)
        reached = self._reached.get()
        if isinstance(reached, BaseException):
            raise reached
        self.waiting = reached

    def close(self) -> None:
        self._go_on.put(False)
        self._thread.join()


def _waiting(passes: list[_Pass]) -> dict[str, list[Any]]:
    by_layer = defaultdict(list)
    for each in passes:
        if each.waiting is not None:
            by_layer[each.waiting.layer].append(each.waiting)
    return by_layer


def _all_stops(
    watch: Watch[Own], model: nn.Module, batches: list[Any], forward: Forward | None, layer: str
) -> list[Own]:
    found: list[Own] = []
    watch(model, batches, forward, lambda stop: found.append(stop.kept()) if stop.layer == layer else None)
    return found


def _note(reached: Counter[str], stop: Stop) -> None:
    reached[stop.layer] += 1


def _counted(watch: Watch[Own], model: nn.Module, batches: list[Any], forward: Forward | None) -> Counter[str]:
    """How often each stop is reached. Unless the path depends on values, one batch of each shape tells."""
    plan, counts = plan_of(model), Counter[str]()
    alike: dict[Any, list[Any]] = defaultdict(list)
    for at, batch in enumerate(batches):
        shapes = tuple(each.shape for each in tensors_in(batch))
        alike[shapes if shapes and plan is not None and plan.has_one_path else at].append(batch)
    for group in alike.values():
        reached = Counter[str]()
        watch(model, group[:1], forward, partial(_note, reached))
        counts.update({layer: count * len(group) for layer, count in reached.items()})
    return counts


def walk(
    model: nn.Module,
    reference: nn.Module,
    batches: list[Any],
    forward: Forward | None,
    watch: Watch[Own],
    float_watch: Watch[Exact],
) -> Generator[tuple[str, list[Own], list[Exact]], None, None]:
    """Each stop's name, with what the model and its float `reference` show there on all batches.

    A stop that one pass reaches several times costs a whole pass of its own, as its later visits cannot be waited for.
    """
    threads, device = torch.get_num_threads(), device_of(model) or torch.device("cpu")
    threads_each = max(1, min(threads, _MOST_THREADS // (2 * len(batches))))
    reused: _Reused = defaultdict(dict)
    with bypassed(reference), ExitStack() as cleanup:
        cleanup.callback(torch.set_num_threads, threads)
        left = _counted(float_watch, reference, batches, forward)

        def started(watching: Watch[Any], replica: nn.Module, batch: Any) -> _Pass:
            run = partial(watching, replica, [batch], forward)
            begun = cleanup.enter_context(closing(_Pass(run, device, left, threads_each)))
            begun.advance()
            return begun

        float_passes = [started(float_watch, _replica(reference, None), batch) for batch in batches]
        passes = [started(watch, _replica(model, reused), batch) for batch in batches]
        while waiting := _waiting(float_passes):
            layer = max(waiting, key=lambda name: len(waiting[name]) / left[name])
            exact, own = waiting[layer], _waiting(passes)[layer]
            if not len(own) == len(exact) == left[layer]:
                exact = _all_stops(float_watch, reference, batches, forward, layer)
                own = _all_stops(watch, model, batches, forward, layer)
            release()
            return_free_memory()
            yield layer, own, exact
            del left[layer], waiting, own, exact
            if not left:
                return
            for weights in reused.values():
                weights.clear()
            for each in (*float_passes, *passes):
                if each.waiting is not None and each.waiting.layer == layer:
                    each.advance()
