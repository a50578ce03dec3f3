"""FSDP2 as a Lightning strategy. Its checkpoints hold whole tensors, so any number of ranks opens them."""

from collections.abc import Mapping
from typing import Any

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from pytorch_lightning.strategies import DDPStrategy
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.optim import Optimizer
from torch.utils._pytree import tree_map

from qat_harness.nn.parts import repeated_parts
from qat_harness.numerics.paging import release
from qat_harness.numerics.shards import is_sharded, joined, local, spread_like
from qat_harness.training.masters import make_masters
from qat_harness.training.module import QATModule


def _shard(model: nn.Module, mesh: DeviceMesh, device: torch.device) -> None:
    """Learned ranges stay whole, since a quantizer may serve two parts. So do scalars, which FSDP refuses."""
    whole = {each for name, each in model.named_parameters() if name.endswith("log_gain") or each.ndim == 0}
    trains_all = any(each.requires_grad and each.dtype == torch.bfloat16 for each in model.parameters())
    for part in (*repeated_parts(model), model):
        if trains_all:
            make_masters(part)
        for each in (each for each in part.parameters() if not each.is_contiguous()):
            each.data = each.data.contiguous()
        fully_shard(part, mesh=mesh, ignored_params=whole, reshard_after_forward=True)
        release()
    model.to(device)


def _for_first_rank(value: Any) -> Any:
    whole = joined(value)
    return None if is_sharded(value) and dist.get_rank() else whole


def whole_state(state: dict[str, Any]) -> dict[str, Any]:
    """Joins a state dict's sharded tensors in place. Only rank 0 keeps them."""
    state.update({key: _for_first_rank(value) for key, value in state.items()})
    return state


class Sharded(DDPStrategy):
    """For a `QATModule`, whose teacher it shards too. Pass its `SharedGradients` as the last callback."""

    def model_to_device(self) -> None:
        """Each part moves as it is sharded, so no device ever holds the whole."""

    def configure_ddp(self) -> None:
        module = self.lightning_module
        assert isinstance(module, QATModule)
        mesh = init_device_mesh(self.root_device.type, (self.world_size,))
        for model in (module.model, *(each.requires_grad_(False) for each in module.teachers)):
            _shard(model, mesh, self.root_device)
        module.to(self.root_device)

    def on_validation_start(self) -> None:
        """Statistics and moving ranges are rank 0's, as under DDP."""
        assert self.lightning_module is not None
        for each in self.lightning_module.buffers():
            if each.is_floating_point():
                dist.broadcast(each, 0)
        super().on_validation_start()

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return whole_state(super().lightning_module_state_dict())

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return tree_map(_for_first_rank, optimizer.state_dict())

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, stored in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
            owners = [each for group in optimizer.param_groups for each in group["params"]]
            state = {
                at: {key: spread_like(each, owners[at]) if each.ndim else each for key, each in own.items()}
                for at, own in stored["state"].items()
            }
            optimizer.load_state_dict(stored | {"state": state})


class SharedGradients(pl.Callback):
    """Averages the gradients of the Parameters that stay whole, and clips all by their joint norm."""

    def __init__(self, clip: float | None) -> None:
        self.clip = clip

    def on_before_optimizer_step(self, trainer: pl.Trainer, pl_module: pl.LightningModule, *_: Any) -> None:
        trained = [each for each in pl_module.parameters() if each.requires_grad]
        whole = [each for each in trained if not is_sharded(each)]
        if whole:
            own = [torch.zeros_like(each) if each.grad is None else each.grad for each in whole]
            used = torch.tensor([float(each.grad is not None) for each in whole], device=pl_module.device)
            total = torch.cat([used, *(each.flatten() for each in own)])
            dist.all_reduce(total)
            used, *sums = total.split([len(whole), *(each.numel() for each in whole)])
            for each, users, found in zip(whole, used.tolist(), sums, strict=True):
                each.grad = found.view_as(each) / trainer.world_size if users else None
        if self.clip is not None:
            self._clip([each.grad for each in trained if each.grad is not None], self.clip, trainer.world_size)

    def _clip(self, gradients: list[Any], most: float, ranks: int) -> None:
        squares = torch.stack([local(each).square().sum() / (1 if is_sharded(each) else ranks) for each in gradients])
        dist.all_reduce(total := squares.sum())
        factor = (most / (total.sqrt() + 1e-6)).clamp_max(1)
        for each in gradients:
            local(each).mul_(factor)
