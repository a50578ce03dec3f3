"""Runs a GGUF file in the llama.cpp that is on the PATH."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from qat_harness.errors import ExportError
from qat_harness.targets.language_models import token_inputs

NOT_FOUND = (
    "no llama-cli with its shared library is on the PATH. "
    "conda-forge has one: micromamba create -p DIR -c conda-forge 'llama.cpp=*=cpu*', and add DIR/bin to the PATH."
)


def find_library() -> Path | None:
    program = shutil.which("llama-cli") or shutil.which("llama-perplexity")
    if program is None:
        return None
    folder = Path(program).resolve().parent
    places = (folder, folder.parent / "lib", folder.parent / "lib64")
    found = (place / name for place in places for name in ("libllama.so", "libllama.dylib", "llama.dll"))
    return next(filter(Path.exists, found), None)


def _end(process: subprocess.Popen[bytes], log: IO[bytes]) -> None:
    process.kill()
    with suppress(BrokenPipeError), process, log:
        pass


class Session:
    """Called with a batch of token ids, it gives their logits. Those of padding are zero."""

    def __init__(self, path: Path, threads: int | None = None) -> None:
        if (library := find_library()) is None:
            raise ExportError(f"llama.cpp cannot run the file: {NOT_FOUND}")
        count = str(threads or torch.get_num_threads())
        command = [sys.executable, "-I", str(Path(__file__).with_name("worker.py")), str(library), str(path), count]
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        environment = os.environ | {"OMP_NUM_THREADS": count, "MKL_NUM_THREADS": count}
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log, env=environment
        )
        weakref.finalize(self, _end, self._process, self._log)

    def _ask(self, method: str, argument: Any, dtype: torch.dtype) -> Tensor:
        requests, answers = self._process.stdin, self._process.stdout
        assert requests is not None and answers is not None
        with suppress(BrokenPipeError):  # it has ended, and its log says why
            requests.write(json.dumps([method, argument]).encode() + b"\n")
            requests.flush()
        size = int.from_bytes(answers.read(8), "little")
        answer = torch.empty(size, dtype=torch.uint8)
        if not size or answers.readinto(answer.numpy()) != size:  # type: ignore[attr-defined]
            self._log.seek(0)
            last_words = self._log.read().decode(errors="replace").strip().splitlines()[-3:]
            raise ExportError(f"llama.cpp cannot run the file: {' '.join(last_words)}")
        return answer.view(dtype)

    def tokenize(self, text: str) -> list[int]:
        return self._ask("tokenize", text, torch.int32).tolist()

    def _logits(self, tokens: Tensor, is_real: Tensor) -> Tensor:
        found = self._ask("logits", tokens[is_real].tolist(), torch.float32).view(int(is_real.sum()), -1)
        return found if is_real.all() else found.new_zeros(len(tokens), found.shape[1]).index_put_((is_real,), found)

    def __call__(self, inputs: Any) -> list[Tensor]:
        ids, mask = token_inputs(inputs)
        are_real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.bool()
        return [torch.stack([self._logits(*each) for each in zip(ids.cpu(), are_real.cpu(), strict=True)])]
