"""Reading typed settings. pydantic, which W&B brings, is the reference for what a value is taken as."""

import copy
import math
import pickle
from typing import Literal

import numpy as np
import pydantic
import pytest

from qat_harness.errors import ConfigError
from qat_harness.spec import QuantConfig, QuantSpec
from qat_harness.values import read_as

TYPED = [None, 0, 1, 4, -1, 4.0, 4.5, math.inf, "4", "4.0", "1e-3", "true", "No", "a", "", [], [4, "8"], {"a": 1}]
KINDS = [int, float, str, bool, int | None, Literal["a", "b"], tuple[int, ...], tuple[int, int], dict[str, float]]


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_a_value_is_read_or_refused_as_by_pydantic(kind):
    def outcome(read, value):
        try:
            return repr(read(value))
        except ValueError:
            return "refused"

    theirs = pydantic.TypeAdapter(kind, config={"allow_inf_nan": False}).validate_python
    for value in [*TYPED, np.int64(4), np.float32(0.5)]:
        assert outcome(lambda each: read_as(kind, each), value) == outcome(theirs, value), value


def test_settings_are_frozen_values():
    spec, config = QuantSpec(num_bits="4"), QuantConfig.preset("int4_per_channel", "rules=[{match: 0, enabled: false}]")
    assert {spec: 1}[QuantSpec().changed(num_bits=4)] and spec != QuantSpec()
    for same in (copy.deepcopy(config), pickle.loads(pickle.dumps(config)), QuantConfig(**config.model_dump())):
        assert same == config == QuantConfig.model_validate_json(same.model_dump_json())
    with pytest.raises(ConfigError, match=r"changed\(num_bits="):
        spec.num_bits = 8
    with pytest.raises(ConfigError, match=r"^rules\.0\.enabled: input should be a valid boolean, not 'maybe'"):
        QuantConfig(rules=[{"match": "head", "enabled": "maybe"}])
