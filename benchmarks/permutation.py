"""Channel permutation: efficacy on apex's benchmark matrix, and the time for a pretrained ResNet-50."""

import copy
import time

import numpy as np
import timm
import torch

import qat_harness as qh


def kept(matrix: np.ndarray) -> float:
    return np.sort(matrix.reshape(-1, 4))[:, 2:].sum()


def efficacy() -> None:
    """The share gained of the way from plain 2:4 to keeping the best half of each row."""
    matrix, search = np.random.RandomState(1).rand(128, 64), qh.find_permutation
    began = time.perf_counter()
    order = search(matrix)
    seconds, bound = time.perf_counter() - began, np.sort(matrix)[:, 32:].sum()
    print(f"efficacy {(kept(matrix[:, order]) - kept(matrix)) / (bound - kept(matrix)):.1%} in {seconds:.1f} s")


def resnet50() -> None:
    model = timm.create_model("resnet50.a1_in1k", pretrained=True)
    plain, began = qh.prune(copy.deepcopy(model)), time.perf_counter()
    table = qh.describe(qh.prune(model, permute=True, example_inputs=torch.randn(1, 3, 224, 224)))
    seconds = time.perf_counter() - began
    before, after = (sum(each.detach().abs().sum() for each in m.parameters() if each.ndim > 1) for m in (plain, model))
    counts = f"{table.reason.str.startswith('permuted').sum()} of {(table.status == 'pruned').sum()} pruned layers"
    print(f"ResNet-50: {counts} permuted in {seconds:.0f} s, keeping {after / before - 1:.1%} more magnitude")


if __name__ == "__main__":
    efficacy()
    resnet50()
