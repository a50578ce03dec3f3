import copy
import itertools

import numpy as np
import pytest
import torch
from torch import nn

import qat_harness as qh
from tests.helpers import Residual, error, images, quantized


def test_each_row_equals_a_model_with_only_that_quantized():
    x, dense = images(), Residual().eval()
    settings = "num_bits=4", "weight.calibrator=max", "activation.calibrator=max"
    model = quantized(copy.deepcopy(dense), x, *settings)
    before, table = model(x), qh.sensitivity(model, [x]).set_index(["layer", "kind"])
    outputs = [(layer, "output") for layer in ("stem", "conv1", "conv2")]
    edges = [*outputs, ("add_0", "operation"), ("adaptive_avg_pool2d_0", "operation")]
    assert len(table) == 13 and (table.loc[edges].output_change > 0).all() and torch.equal(model(x), before)
    for (layer, kind), row in table.drop(edges).iterrows():
        other = "weight" if kind == "activation" else "activation"
        rule = f"rules=[{{match: {layer}, enabled: true, {other}: {{enabled: false}}}}]"
        alone = quantized(copy.deepcopy(dense), x, *settings, "target=layers", "enabled=false", rule)
        if kind == "weight":
            weight = getattr(alone, layer).weight
            assert row.sqnr_db == pytest.approx(
                -20 * np.log10(error(getattr(alone, layer).weight_quantizer(weight), weight))
            )
        assert row.output_change == pytest.approx(error(alone(x), dense(x)), rel=1e-3)


@pytest.mark.parametrize("budget", [2.5, 3, 5])
def test_the_choice_is_the_best_by_brute_force_and_works_as_rules(budget):
    x, dense = images(), Residual().eval()
    table = qh.sensitivity(quantized(copy.deepcopy(dense), x), [x], num_bits=[2, 3, 4, 8]).query("kind == 'weight'")
    options = [list(rows.itertuples()) for _, rows in table.groupby("layer")]
    affordable = [
        choice
        for choice in itertools.product(*options)
        if np.average([each.num_bits for each in choice], weights=[each.elements for each in choice]) <= budget
    ]
    best = min(affordable, key=lambda choice: sum(each.output_change**2 for each in choice))
    qh.quantize(dense, qh.QuantConfig(rules=qh.choose_bits(table, budget)), x)
    assert [getattr(dense, each.layer).weight_quantizer.num_bits for each in best] == [each.num_bits for each in best]


def test_mistakes_are_named():
    x = torch.randn(4, 8)
    with pytest.raises(qh.HarnessError, match="no quantized layer"):
        qh.sensitivity(nn.Linear(8, 8), [x])
    model = quantized(nn.Linear(8, 8), x)
    with pytest.raises(qh.HarnessError, match="several widths"):
        qh.choose_bits(qh.sensitivity(model, [x]), 4)
    with pytest.raises(qh.HarnessError, match="below the narrowest"):
        qh.choose_bits(qh.sensitivity(model, [x], num_bits=[4, 8]), 3)
