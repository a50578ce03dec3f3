import copy
import itertools

import numpy as np
import pytest
import torch
from torch import nn

import qat_harness as qh
from qat_harness.errors import ConfigError
from qat_harness.pattern import Pattern
from qat_harness.sparsity.permute import permute_channels
from qat_harness.sparsity.prune import plan_masks
from tests.helpers import Lambda, Residual, images, quantized


def kept(matrix):
    return np.sort(np.abs(np.asarray(matrix)).reshape(-1, 4))[:, 2:].sum()


def test_the_search_finds_the_brute_force_optimum():
    matrix = np.random.default_rng(0).normal(size=(16, 12))
    quads = {quad: kept(matrix[:, quad]) for quad in itertools.combinations(range(12), 4)}
    best = max(
        quads[a] + quads[b] + quads[tuple(sorted(set(range(12)) - {*a, *b}))]
        for a in quads
        if a[0] == 0
        for b in itertools.combinations(sorted(set(range(12)) - set(a)), 4)
    )
    assert kept(matrix[:, qh.find_permutation(matrix, effort=0.2)]) == pytest.approx(best)


def test_efficacy_on_apexs_benchmark_matrix():
    matrix = np.random.RandomState(1).rand(128, 64)
    order = qh.find_permutation(matrix)
    assert sorted(order.tolist()) == list(range(64))
    assert (kept(matrix[:, order]) - kept(matrix)) / (np.sort(matrix)[:, 32:].sum() - kept(matrix)) >= 0.375


def permuted(model, make_inputs):
    """The notes, having checked that the dense output is the same on other inputs than the example."""
    original, other = copy.deepcopy(model.eval()), make_inputs()
    notes = permute_channels(model, plan_masks(model, Pattern.parse("m4n2_1d")), make_inputs(), effort=0.02)
    assert torch.allclose(model(other), original(other), atol=1e-4, rtol=1e-4)
    for name, note in notes.items():
        rows = (each.get_submodule(name).weight.detach().movedim(1, -1) for each in (model, original))
        assert note.startswith("not") or not torch.equal(*rows)
    return notes


def test_residual_groups_move_together():
    assert [note.split(",")[0] for note in permuted(Residual(), images).values()] == ["permuted"] * 3


def test_depthwise_convs_and_squeeze_excitation_are_followed():
    block = pytest.importorskip("torchvision").models.mobilenet_v3_small(num_classes=8).features[:6]
    for norm in (each for each in block.modules() if isinstance(each, nn.BatchNorm2d)):
        for tensor in (norm.weight.data, norm.bias.data, norm.running_mean, norm.running_var):
            tensor.uniform_(0.5, 1.5)
    notes = permuted(block, lambda: torch.randn(2, 3, 32, 32))
    assert len(notes) > 5 and all(note.startswith("permuted") for note in notes.values())


def test_a_transformers_feed_forward_width_is_permuted():
    notes = permuted(nn.TransformerEncoderLayer(16, 2, 32), lambda: torch.randn(5, 2, 16))
    assert notes["linear2"].startswith("permuted") and notes["linear1"].startswith("not permuted")


@pytest.mark.parametrize(
    ("between", "reason"),
    [
        (lambda s, y: y.flip(1), "flip_0 depends on their order"),
        (lambda s, y: torch.cat(y.chunk(2, 1)[::-1], 1), "mixes them"),
        (lambda s, y: y * torch.arange(16), "computed constant"),
        (lambda s, y: y + s.a.bias[0], "also uses one of their parameters"),
        (lambda s, y: y if y.isfinite().all() else s.c(y), "never runs c"),
    ],
)
def test_what_cannot_be_shown_safe_is_skipped_with_a_reason(between, reason):
    extra = {"c": nn.Linear(16, 16)} if "never" in reason else {}
    model = Lambda(lambda s, x: s.b(between(s, s.a(x))), a=nn.Linear(16, 16), b=nn.Linear(16, 16), **extra)
    notes = permuted(model, lambda: torch.randn(4, 16))
    assert notes["b"].startswith("not permuted") and (reason in notes["b"] or "mixes them" in notes["b"])


def test_prune_keeps_more_with_permutation_and_refuses_it_after_quantize():
    plain = Residual()
    better = qh.prune(copy.deepcopy(plain), permute=True, permute_effort=0.05, example_inputs=images())
    assert better.conv2.weight.abs().sum() > qh.prune(plain).conv2.weight.abs().sum()
    assert "more magnitude" in qh.describe(better).set_index("name").reason["conv2.weight"]
    with pytest.raises(ConfigError, match="before quantize"):
        qh.prune(quantized(Residual(), images()), permute=True, example_inputs=images())
