"""Opens a folder as its users do."""

import io
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qat_harness.models.libraries import library
from qat_harness.nn.calling import call
from qat_harness.targets.base import Run


def loaded(path: Path) -> Run:
    with redirect_stderr(io.StringIO()):  # its progress bars have no switch
        model = library("transformers").AutoModelForCausalLM.from_pretrained(path, trust_remote_code=False).eval()
    model.config.use_cache = False

    @torch.no_grad()
    def run(inputs: Any) -> list[Tensor]:
        with redirect_stderr(io.StringIO()):
            return [call(model, inputs).logits]

    return run
