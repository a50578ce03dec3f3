"""Builds one of the package's C files on first use. Every caller has a plain path for when that is impossible."""

import ctypes
import os
import shlex
import subprocess
import tempfile
import warnings
from pathlib import Path

import torch
from torch import Tensor

from qat_harness.errors import HarnessWarning
from qat_harness.numerics.recording import is_transforming

_FLAGS = "-O3 -fno-math-errno -fno-trapping-math -ffp-contract=off -shared -fPIC"
# Apple's compiler has no OpenMP, so there the kernels take one thread. Older ones know no native Arm either.
_TRIED = "-march=native -fopenmp", "-march=native -fopenmp-simd", ""


def fall_back(kernels: str, why: str) -> None:
    cause = next((line for line in why.splitlines() if "error" in line.lower()), why).strip()[:300]
    warnings.warn(f"Slower code takes the place of {kernels}: {cause}", HarnessWarning, stacklevel=2)


def build(source: Path, **signatures: tuple[int, int]) -> ctypes.CDLL | None:
    """Each function takes so many pointers and then so many int64s.

    It is built anew in each process: that is quick, and right for the CPU even on a file system shared by a cluster.
    """
    with tempfile.TemporaryDirectory() as folder:
        built, compiler = os.path.join(folder, f"{source.stem}.so"), shlex.split(os.environ.get("CC", "cc"))
        for flags in _TRIED:
            try:
                command = [*compiler, *_FLAGS.split(), *flags.split(), str(source), "-o", built, "-lm"]
                subprocess.run(command, check=True, capture_output=True, text=True, errors="replace")
                library = ctypes.CDLL(built)
                break
            except (OSError, subprocess.CalledProcessError) as error:
                why = getattr(error, "stderr", None) or str(error)
        else:
            fall_back(f"{source.name}, which needs a C compiler", why)
            return None
    for name, (pointers, integers) in signatures.items():
        getattr(library, name).argtypes = [ctypes.c_void_p] * pointers + [ctypes.c_int64] * integers
    return library


def addresses(*tensors: Tensor | None) -> list[int | None]:
    return [None if tensor is None else tensor.data_ptr() for tensor in tensors]


def is_plain_cpu(x: Tensor) -> bool:
    return is_untraced(x) and x.is_cpu


def is_untraced(x: Tensor) -> bool:
    """Whether `x` is real memory that nothing is tracing, so that a kernel torch cannot see may work on it."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or type(x) not in (Tensor, torch.nn.Parameter):
        return False
    return x.numel() > 0 and not x.is_sparse and not is_transforming()
