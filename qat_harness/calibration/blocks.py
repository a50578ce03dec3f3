"""Walks any model block by block, at a cost that is linear in its depth.

A block is one convolution or Linear, with whatever the model computes up to the next. The model's code is never cut
up: each batch's forward pass runs once, in a thread of its own, and waits before each layer until that layer is done.
Only one thread runs at a time, and all that is held is what the waiting passes hold.
"""

import threading
from collections import Counter, defaultdict
from collections.abc import Collection, Generator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from queue import SimpleQueue
from typing import Any

import torch
from torch import nn

from qat_harness.calibration.probing import Call, probe
from qat_harness.nn.calling import Forward, copied, device_of
from qat_harness.nn.simulation import Simulation, runners
from qat_harness.nn.slots import bypassed, slots
from qat_harness.transform.apply import plan_of

_MOST_THREADS = 1024  # each pass keeps its own pool of OpenMP threads


@dataclass(frozen=True)
class Block:
    runner: Simulation
    calls: list[Call]  # on all batches, with the inputs that the blocks before it now give
    float_calls: list[Call]  # the same in the float model, with its own weights

    def has_inputs_of(self, other: "Block") -> bool:
        """Whether both are Linear layers that are given the very same tensors, and round them alike."""
        own, others = (each.runner.layer.input_quantizer for each in (self, other))
        round_alike = own is others or all(not each.enabled and each.pre_quant_scale is None for each in (own, others))
        are_linear = self.runner.layer.weight.ndim == other.runner.layer.weight.ndim == 2
        return (
            round_alike and are_linear and [id(each.x) for each in self.calls] == [id(each.x) for each in other.calls]
        )


class _Abandoned(BaseException):
    """Ends a pass, through any `except Exception` in the model."""


def _replica(model: nn.Module) -> nn.Module:
    """Shares the model's tensors and quantizers, but not what its forward may keep on `self` between two layers."""
    shared = [*model.parameters(), *model.buffers(), *slots(model).values(), plan_of(model)]
    return copied(model, shared)


class _Pass:
    """One batch's forward pass, which waits before each layer that is among the `stops` at that time."""

    def __init__(self, model: nn.Module, batch: Any, forward: Forward | None, stops: Collection[str], threads: int):
        self.model, self.stops = _replica(model), stops
        self.waiting: Call | None = None
        self._go_on, self._reached = SimpleQueue[bool](), SimpleQueue[Call | BaseException | None]()
        kind = (device_of(model) or torch.device("cpu")).type
        autocast = torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
        self._thread = threading.Thread(target=self._run, args=(batch, forward, autocast, threads), daemon=True)
        self._thread.start()

    def _wait(self) -> None:
        if not self._go_on.get():
            raise _Abandoned

    def _visit(self, call: Call) -> None:
        if call.layer in self.stops:
            self._reached.put(call)
            self._wait()

    def _run(self, batch: Any, forward: Forward | None, autocast: torch.autocast, threads: int) -> None:
        try:
            self._wait()
            if threads != torch.get_num_threads():
                torch.set_num_threads(threads)
            with autocast:
                probe(self.model, [batch], forward, self._visit)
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


def _waiting(passes: list[_Pass]) -> dict[str, list[Call]]:
    by_layer = defaultdict(list)
    for each in passes:
        if each.waiting is not None:
            by_layer[each.waiting.layer].append(each.waiting)
    return by_layer


def _all_calls(model: nn.Module, batches: list[Any], forward: Forward | None, layer: str) -> list[Call]:
    found: list[Call] = []

    def visit(call: Call) -> None:
        if call.layer == layer:  # a copy, since the model may go on to overwrite its input
            found.append(replace(call, x=call.x.clone()))

    probe(model, batches, forward, visit)
    return found


def blocks(
    model: nn.Module, reference: nn.Module, batches: list[Any], forward: Forward | None
) -> Generator[Block, None, None]:
    """In the order in which they run. `reference` is a copy of the model, which stands for the float one.

    A layer that one pass calls several times costs a whole pass of its own, as its later inputs cannot be waited for.
    """
    layers, threads = runners(model), torch.get_num_threads()
    threads_each = max(1, min(threads, _MOST_THREADS // (2 * len(batches))))
    with bypassed(reference), ExitStack() as cleanup:
        cleanup.callback(torch.set_num_threads, threads)
        left: Counter[str] = Counter()  # the layers still to come, each with the number of its calls
        probe(reference, batches, forward, lambda call: left.update([call.layer]))

        def started(which: nn.Module, batch: Any) -> _Pass:
            begun = cleanup.enter_context(closing(_Pass(which, batch, forward, left, threads_each)))
            begun.advance()
            return begun

        float_passes = [started(reference, batch) for batch in batches]
        passes = [started(model, batch) for batch in batches]
        while waiting := _waiting(float_passes):
            layer = max(waiting, key=lambda name: len(waiting[name]) / left[name])
            float_calls, calls = waiting[layer], _waiting(passes)[layer]
            if not len(calls) == len(float_calls) == left[layer]:
                float_calls = _all_calls(reference, batches, forward, layer)
                calls = _all_calls(model, batches, forward, layer)
            yield Block(layers[layer], calls, float_calls)
            del left[layer], waiting, calls, float_calls
            for each in (*float_passes, *passes):
                if each.waiting is not None and each.waiting.layer == layer:
                    each.advance()
