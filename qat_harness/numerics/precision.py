"""By default torch lets a GPU's convolutions cut float32 to TF32, which flips codes that the deployed model keeps."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch


@contextmanager
def full_float32() -> Iterator[None]:
    backends: Any = torch.backends
    with ExitStack() as undoing:
        for each in (backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul, backends.mkldnn.matmul):
            undoing.callback(setattr, each, "fp32_precision", each.fp32_precision)
        # torch has an older set of switches too, and refuses to read those once the two disagree.
        with suppress(RuntimeError):
            undoing.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
            backends.cudnn.allow_tf32 = False
        with suppress(RuntimeError):
            undoing.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        for each in (backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul):
            each.fp32_precision = "ieee"
        yield
