import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qat_harness as qh
from tests.helpers import Lambda, assert_parity, assert_trains, error, images, quantized, run_onnx, runtime_ops, session
from tests.operation_cases import CASES, between_convs


@pytest.mark.parametrize("case", CASES)
def test_each_operation_is_treated_as_the_table_says_and_exports(case, tmp_path):
    function, op, treatment = CASES[case]
    model, x = between_convs(function).eval(), images() * 6
    original = copy.deepcopy(model)
    table = qh.describe(quantized(model, x))
    assert set(table[table.op == op].status) == {treatment}
    assert 0 < error(model(x), original(x)) < 0.15
    assert_trains(model, x)
    # Averaging codes under the same scale lands on ties all the time, and a tie may round either way.
    ops = runtime_ops(assert_parity(model, x, tmp_path, tolerance=5e-3))
    assert ops["QLinearConv"] >= 2 and not ops["Conv"] + ops["FusedConv"]


def test_an_unknown_operation_is_reported():
    table = qh.describe(quantized(between_convs(CASES["unknown"][0]), images()))
    assert "unknown operation" in table[table.op == "cumsum"].reason.item()


def test_dropout_follows_train_and_eval():
    model = quantized(between_convs(CASES["dropout"][0]), x := images())
    assert torch.equal(model(x), model(x)) and not torch.equal(model.train()(x), model(x))


def test_a_model_with_no_parameters_and_several_inputs(tmp_path):
    inputs = images(), images()
    model = quantized(Lambda(lambda s, a, b: F.relu(a + b) * b), inputs)
    model(*(leaves := [each.clone().requires_grad_() for each in inputs])).sum().backward()
    assert all(each.grad.any() for each in leaves)
    assert runtime_ops(assert_parity(model, inputs, tmp_path)).keys() >= {"QLinearAdd", "QLinearMul"}


def test_keyword_inputs_and_dict_outputs_keep_their_names(tmp_path):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(4, 4)

        def forward(self, *, left, right, twice=False):
            return {"sum": self.fc(left) + right * (2 if twice else 1), "rest": [self.fc(right), None]}

    inputs = {"right": torch.randn(1, 4), "twice": True, "left": torch.randn(1, 4)}
    model = quantized(Model(), inputs)
    assert_trains(model, inputs)
    loaded = session(path := assert_parity(model, inputs, tmp_path))
    assert [each.name for each in (*loaded.get_inputs(), *loaded.get_outputs())] == ["right", "left", "sum", "rest_0"]
    assert run_onnx(path, (torch.randn(5, 4), torch.randn(5, 4)))[0].shape == (5, 4)
