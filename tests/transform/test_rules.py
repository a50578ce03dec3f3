from collections import OrderedDict

import pytest
import torch
from torch import nn

from qat_harness.errors import ConfigError
from tests.helpers import quantized


def bits(rules, *overrides):
    """Each layer's weight bits, or None if it stays float."""
    body = nn.Sequential(*(nn.Linear(4, 4) for _ in range(11)))
    model = nn.Sequential(OrderedDict(conv=nn.Conv1d(2, 2, 1), norm=nn.BatchNorm1d(2), body=body, head=nn.Linear(4, 4)))
    quantized(model, torch.randn(3, 2, 4), f"rules=[{rules}]", *overrides)
    assert not hasattr(model.norm, "input_quantizer")
    layers = map(model.get_submodule, ("conv", "body.1", "body.10", "head"))
    return [layer.weight_quantizer.num_bits if hasattr(layer, "weight_quantizer") else None for layer in layers]


def four(selector, num_bits=4):
    return f"{{{selector}, weight: {{num_bits: {num_bits}}}}}"


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        (four("match: body.1"), [8, 4, 8, 8]),
        (four("match: body"), [8, 4, 4, 8]),
        (four("match: 'body.1*'"), [8, 4, 4, 8]),
        (four("type: Linear"), [8, 4, 4, 4]),
        (four("type: torch.nn.Conv1d"), [4, 8, 8, 8]),
        ("{match: head, enabled: false}", [8, 8, 8, None]),
        (f"{four('match: body.1')}, {four('match: body', 6)}", [8, 4, 6, 8]),
        (f"{four('match: body')}, {four('type: Linear', 6)}", [8, 4, 4, 6]),
        (f"{four('match: head')}, {four('match: h*', 6)}", [8, 8, 8, 6]),
        (four("match: body.1") + ", " + four("match: '*'", 6), [6, 4, 6, 6]),
        ("{match: body.1, enabled: true}, {match: body, enabled: false}", [8, 8, None, 8]),
        ("{match: '*', enabled: true, activation: {num_bits: 6}}", [8, 8, 8, 8]),
    ],
)
def test_precedence(rules, expected):
    assert bits(rules) == expected


def test_when_disabled_only_enabled_layers_are_quantized():
    assert bits("{match: body.1, enabled: true}, " + four("type: Linear"), "enabled=false") == [None, 4, None, None]
    with pytest.raises(ConfigError, match="no rule enables"):
        bits(four("match: head"), "enabled=false")


@pytest.mark.parametrize(
    ("rule", "hint"), [("match: haed", "'head'"), ("type: Linaer", "'Linear'"), ("match: bod", "'body'")]
)
def test_a_rule_that_matches_nothing_suggests_near_names(rule, hint):
    with pytest.raises(ConfigError, match=f"matches no module.*Did you mean {hint}"):
        bits(four(rule))
