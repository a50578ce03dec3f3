"""Every kernel in the table passes `conformance.py`. Triton's do so in its interpreter, and compile for GPUs."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from qat_harness.kernels import KERNELS
from qat_harness.kernels.cast import REMAINDERS, Cast, Rounding
from tests.kernels import conformance


@pytest.mark.parametrize("name", sorted(set(KERNELS) - {"triton"}))
def test_values_and_gradients_are_numpys(name):
    served = [case for case in conformance.INTEGERS if conformance.check_integers(name, *case)]
    assert served == [case for case in conformance.INTEGERS if name != "c_groups" or not case[0]]


@pytest.mark.parametrize("name", conformance.FORMATS)
def test_a_c_kernel_gives_each_formats_own_values(name):
    for dtype in (torch.float32, *([] if name.startswith("paired") else [torch.bfloat16])):
        for channels_last in (False, name != "along channels"):
            assert any(conformance.check_format(each, name, dtype, channels_last) for each in ("c_rows", "c_groups"))


@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize("channels_last", [False, True])
def test_the_c_kernel_equalizes(channels_last, relu):
    assert conformance.check_factors("c_rows", torch.float32, channels_last, relu)


@pytest.mark.parametrize("case", conformance.SIGNED, ids=str)
def test_the_c_kernel_mirrors_a_weight(case):
    conformance.check_signs("c_rows", *case)


def in_another_process(code, **environment):
    command = [sys.executable, "-c", code]
    ended = subprocess.run(command, cwd=Path(__file__).parents[2], env=os.environ | environment, capture_output=True)
    assert ended.returncode == 0, ended.stderr.decode()[-3000:]


INTERPRETED = """
import torch
from qat_harness.calibration.statistics import Statistics
from qat_harness.kernels import triton
from tests.kernels import conformance

conformance.check_all("triton")
rows = torch.randn(3, 3000).round(decimals=1)
found, triton.histogram = Statistics.of(rows), lambda *_: None
torch.testing.assert_close(found.tensors(), Statistics.of(rows).tensors(), rtol=0, atol=0)
"""


def test_tritons_kernels_conform_in_its_interpreter():
    pytest.importorskip("triton")
    in_another_process(INTERPRETED, TRITON_INTERPRET="1")


@pytest.mark.parametrize("capability", [80, 90])
def test_tritons_kernels_compile_with_exact_arithmetic(capability, monkeypatch, tmp_path):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import mangle_type

    from qat_harness.kernels import triton as launching
    from qat_harness.kernels import triton_code

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    compiled = []

    class Compiling:
        def __init__(self, kernel):
            self.kernel = kernel

        def __getitem__(self, grid):
            return self.compile

        def compile(self, *arguments, enable_fp_fusion, num_warps, **constants):
            given = dict(zip(self.kernel.arg_names, arguments, strict=False))
            constants |= {name: each for name, each in given.items() if each is None or (type(each), each) == (int, 1)}
            types = {
                name: "constexpr" if name in constants else mangle_type(given[name]) for name in self.kernel.arg_names
            }
            source = triton.compiler.ASTSource(self.kernel, types, constants)
            options = {"enable_fp_fusion": enable_fp_fusion, "num_warps": num_warps}
            compiled.append(triton.compile(source, GPUTarget("cuda", capability, 32), options).asm)

    kernels = {name: Compiling(getattr(triton_code, name)) for name in ("forward", "backward", "histogram")}
    monkeypatch.setattr(launching, "code", lambda: type("Kernels", (), kernels))
    monkeypatch.setattr(launching, "_IS_INTERPRETED", True)  # so that it takes tensors on the CPU
    names = "zero point", "paired", "along channels", "per token, zero point", "fp8", "mxfp4_even", "nvfp4", "iq4_nl"
    for at, name in enumerate(names):
        quantizer, x = conformance.case(name, conformance.DTYPES[at % 3], channels_last=True)
        quantizer(x.requires_grad_(), relu=at == 0).sum().backward()
    quantizer, x = conformance.case("per channel", torch.bfloat16)
    quantizer.mirrored(torch.nn.Parameter(x), torch.ones(3)).sum().backward()
    KERNELS["triton"].forward(x, Cast(Rounding(-8, 7), torch.ones(1), factors=torch.ones(4, 1, 1)))
    launching.histogram(torch.ones(2, 99), torch.ones(2, 1), 8)
    assert len(compiled) == 18 and all(each["cubin"] for each in compiled)
    assert not any(rough in each["ptx"] for each in compiled for rough in ("div.full", "div.approx", "fma.rn.f32"))


def test_the_c_kernels_are_operators_that_torch_can_check():
    x, scale, operators = torch.randn(3, 40), torch.full((3, 1), 0.1), torch.ops.qat_harness
    rounding, checks = Rounding(-8, 7).numbers(), ("test_schema", "test_faketensor")
    by_rows = x, None, torch.empty_like(x), scale, None, None, None, None, rounding, 1, REMAINDERS
    by_groups = x, scale, None, None, rounding, 40, 3, True, True
    for operator, arguments in (
        (operators.c_rows_forward, by_rows),
        (operators.c_rows_backward, (x, None, x.clone(), *operators.c_rows_forward(*by_rows)[1:], [3, 1])),
        (operators.c_groups_forward, by_groups),
        (operators.c_groups_backward, (x, x.clone(), *operators.c_groups_forward(*by_groups)[1:], 40, [3, 1])),
    ):
        torch.library.opcheck(operator, arguments, test_utils=checks)
