"""Chooses each layer's weight bits within a budget, as an integer program."""

import glob
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import Bounds, LinearConstraint, milp

from qat_harness.errors import ConfigError


def choose_bits(table: pd.DataFrame, average_bits: float) -> list[dict[str, Any]]:
    """`quant.rules` from the table of `sensitivity(..., num_bits=[...])`, with at most `average_bits` for each weight.

    It takes the layers' errors as independent, and minimises the sum of their squares. Tied weights get one width.
    """
    rows = table[table["kind"] == "weight"]
    rows = rows.assign(tensor=rows["tied_to"].fillna(rows["layer"]), cost=rows["output_change"] ** 2)
    options = rows.groupby(["tensor", "num_bits"], as_index=False).agg(cost=("cost", "sum"), size=("elements", "max"))
    if not options["tensor"].duplicated().any():
        raise ConfigError("There is nothing to choose from: measure several widths, as with num_bits=[2, 3, 4, 8].")
    member = pd.get_dummies(options["tensor"]).to_numpy(float).T
    total = options.drop_duplicates("tensor")["size"].sum()
    bits = (options["size"] * options["num_bits"]).to_numpy(float)
    found = milp(
        options["cost"].to_numpy() / max(options["cost"].median(), 1e-30),
        constraints=[LinearConstraint(member, 1, 1), LinearConstraint(bits, ub=average_bits * total)],
        integrality=np.ones(len(options)),
        bounds=Bounds(0, 1),
    )
    if found.x is None:
        raise ConfigError(f"An average of {average_bits} bits is below the narrowest choice, {rows['num_bits'].min()}.")
    chosen = options[found.x > 0.5].set_index("tensor")["num_bits"]
    return [
        {"match": glob.escape(layer), "weight": {"format": "int", "num_bits": int(chosen[tensor])}}
        for layer, tensor in rows.drop_duplicates("layer")[["layer", "tensor"]].itertuples(index=False)
    ]
