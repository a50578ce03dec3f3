"""Training on several devices. Rank 0 runs the whole job and writes every file. The others only help it train.

They never see the command line, so they cannot start a sweep. A process group lasts for one training stage.
"""

import functools
import logging
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from pytorch_lightning.loggers import Logger
from pytorch_lightning.plugins.environments import TorchElasticEnvironment
from pytorch_lightning.strategies import DDPStrategy
from torch import nn

from qat_harness.checkpoint import read_shared, snapshot, write_tensors
from qat_harness.errors import RunError, error_text
from qat_harness.numerics.paging import is_large
from qat_harness.pipeline.config.schema import RunConfig
from qat_harness.pipeline.ranks.assignment import Assignment
from qat_harness.pipeline.ranks.launch import launched_ranks
from qat_harness.pipeline.setup.workbench import Workbench
from qat_harness.pipeline.watching.progress import Advance
from qat_harness.training.fitting import Divergence, Outcome
from qat_harness.training.resuming import read_state
from qat_harness.training.sharding import Sharded

_POLL_SECONDS = 0.05


class _Environment(TorchElasticEnvironment):
    """Tells Lightning that the processes and their group are there already."""

    main_address, main_port = "127.0.0.1", 0  # never contacted

    def __init__(self, rank: int, ranks: int, devices: int) -> None:
        self.rank, self.ranks, self.devices = rank, ranks, devices

    def world_size(self) -> int:
        return self.ranks

    def global_rank(self) -> int:
        return self.rank

    def local_rank(self) -> int:
        return self.rank % self.devices

    def node_rank(self) -> int:
        return self.rank // self.devices


@contextmanager
def _group(store: dist.Store, number: int, rank: int, bench: Workbench) -> Iterator[dict[str, Any]]:
    """Yields the `Trainer`'s arguments."""
    trainer, threads = bench.config.trainer, torch.get_num_threads()
    if bench.device.type == "cuda":
        torch.cuda.set_device(rank % trainer.devices)
    backend = "nccl" if bench.device.type == "cuda" else "gloo"
    dist.init_process_group(
        backend, store=dist.PrefixStore(f"group{number}", store), rank=rank, world_size=trainer.ranks
    )
    try:
        torch.set_num_threads(threads if launched_ranks() else max(1, threads // trainer.devices))
        yield {
            "strategy": Sharded(process_group_backend=backend)
            if trainer.strategy == "fsdp"
            else DDPStrategy(find_unused_parameters=True, process_group_backend=backend),
            "environment": _Environment(rank, trainer.ranks, trainer.devices),
            "devices": trainer.devices,
            "num_nodes": trainer.num_nodes,
        }
    finally:
        torch.set_num_threads(threads)
        dist.destroy_process_group()


@functools.cache
def _launcher_store() -> dist.Store:
    store = next(dist.rendezvous("env://"))[0]
    return dist.PrefixStore(f"qat_harness{os.environ.get('TORCHELASTIC_RESTART_COUNT', '')}", store)


def _announce(store: dist.Store, config: str) -> int:
    """Tells the helpers of the next stage or, with no config, of the end."""
    number = store.add("stages", 1)
    store.set(f"stage{number}", config)
    return number


@contextmanager
def _parcel(assignment: Assignment, model: nn.Module) -> Iterator[dict[str, Any] | Path]:
    """The tensors that a helper needs. Those of a large model go through a file, which all ranks map."""
    models = {"model": snapshot(model), "teacher": assignment.teacher}
    if not is_large(model):
        yield models | {"state": assignment.state}
        return
    with tempfile.TemporaryDirectory(dir=assignment.state_path.parent.resolve(), prefix=".") as folder:
        write_tensors(models, path := Path(folder, "models.pt"))
        yield path


class Team:
    """Rank 0's side. Helpers on this machine start when a stage first needs them, and stop with the job."""

    def __init__(self, bench: Workbench) -> None:
        self.bench, self.ranks = bench, bench.config.trainer.ranks
        self._cleanup = ExitStack()
        self._helpers: list[subprocess.Popen[bytes]] = []

    def close(self) -> None:
        for helper in self._helpers:
            helper.kill()
        self._cleanup.close()

    @functools.cached_property
    def _store(self) -> dist.Store:
        if launched_ranks():
            return _launcher_store()
        path = os.path.join(self._cleanup.enter_context(tempfile.TemporaryDirectory()), "store")
        os.environ.setdefault("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # loopback
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        for rank in range(1, self.ranks):
            command = [sys.executable, "-m", __name__, path, str(rank)]
            helper = subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, start_new_session=True)
            self._helpers.append(self._cleanup.enter_context(helper))
        return dist.FileStore(path, -1)

    def _check_helpers(self) -> None:
        if self._store.check(["error"]):
            raise RunError(self._store.get("error").decode())
        for rank, helper in enumerate(self._helpers, 1):
            if helper.poll() is not None:
                raise RunError(f"The process of rank {rank} ended with status {helper.returncode}.")

    def train(self, assignment: Assignment, model: nn.Module, logger: Logger, advance: Advance) -> Outcome:
        if self.ranks == 1:
            index = self.bench.device.index
            return assignment.carry_out(self.bench, model, logger, advance, devices=[index] if index else 1)
        number = _announce(self._store, self.bench.config.model_dump_json())
        while self._store.add(f"ready{number}", 0) < self.ranks - 1:
            self._check_helpers()
            time.sleep(_POLL_SECONDS)
        try:
            with _group(self._store, number, 0, self.bench) as placement, _parcel(assignment, model) as parcel:
                dist.broadcast_object_list([replace(assignment, teacher=None, state=None), parcel], 0)
                return assignment.carry_out(self.bench, model, logger, advance, **placement)
        except RuntimeError:
            self._check_helpers()  # a broken connection says less than the error that broke it
            raise


def dismiss() -> None:
    """Lets the helpers that a launcher started end."""
    _announce(_launcher_store(), "")


def _help_with(store: dist.Store, number: int, rank: int, bench: Workbench) -> None:
    store.add(f"ready{number}", 1)
    with _group(store, number, rank, bench) as placement:
        received: list[Any] = [None, None]
        dist.broadcast_object_list(received, 0)
        assignment, parcel = received
        if isinstance(parcel, Path):
            parcel = read_shared(parcel, is_checked=True) | {"state": read_state(assignment.state_path)}
        assignment = replace(assignment, teacher=parcel["teacher"], state=parcel["state"])
        try:
            assignment.carry_out(
                bench, bench.unplaced(parcel["model"]), logger=False, advance=lambda *_: None, **placement
            )
        except Divergence:
            pass  # rank 0 reports it
        except Exception as error:  # said before the group breaks, which is when rank 0 looks
            store.compare_set("error", "", f"Rank {rank}: {error_text(error)}")
            raise


def serve(rank: int, store: dist.Store | None = None) -> None:
    """Helps with each stage that rank 0 announces, until it announces the end."""
    store = store or _launcher_store()
    number = 0
    bench: Workbench | None = None
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    try:
        while True:
            number += 1
            while not store.check([f"stage{number}"]):
                time.sleep(_POLL_SECONDS)
            if not (text := store.get(f"stage{number}")):
                return
            config = RunConfig.model_validate_json(text)
            if bench is None or bench.config != config:
                bench = Workbench.prepare(config)
            _help_with(store, number, rank, bench)
    except Exception as error:
        store.compare_set("error", "", f"Rank {rank}: {error_text(error)}")
        sys.exit(1)


def _end_with_rank_0() -> None:
    os.read(0, 1)  # returns when the other end closes, even if its process was killed
    os._exit(0)


if __name__ == "__main__":
    threading.Thread(target=_end_with_rank_0, daemon=True).start()
    serve(int(sys.argv[2]), dist.FileStore(sys.argv[1], -1))
