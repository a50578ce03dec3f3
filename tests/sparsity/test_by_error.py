"""Masks that are chosen, and made up for, on calibration data."""

import copy

import pytest
import torch
from torch import nn

import qat_harness as qh
from tests.helpers import error


@pytest.mark.parametrize("is_conv", [False, True])
def test_it_keeps_two_of_four_and_beats_pruning_by_magnitude_on_unseen_data(is_conv):
    layer = (lambda: nn.Conv1d(32, 32, 3)) if is_conv else (lambda: nn.Linear(32, 32))
    dense, x = nn.Sequential(layer(), nn.ReLU(), layer()), torch.randn(256, 16, 8) @ torch.randn(8, 32)
    seen, unseen = (x.mT if is_conv else x).chunk(2)
    plain, model = qh.prune(copy.deepcopy(dense)), qh.prune(copy.deepcopy(dense), batches=seen.chunk(4))
    assert error(model(unseen), dense(unseen)) < error(plain(unseen), dense(unseen)) / 2

    model(seen).square().sum().backward()
    qh.keep_masks(model, optimizer := torch.optim.SGD(model.parameters(), 1e-3))
    optimizer.step()
    for each in (model[0], model[2]):
        assert ((each.weight.movedim(1, -1).reshape(-1, 4) != 0).sum(1) == 2).all()
