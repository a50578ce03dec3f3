import pytest

from qat_harness.errors import HarnessWarning
from qat_harness.integer import gemm
from qat_harness.kernels import fused
from qat_harness.numerics.native import build


@pytest.mark.parametrize("module", [fused, gemm])
def test_each_c_file_builds_wherever_a_compiler_works(module, tmp_path):
    """The kernels' own tests are skipped when their file does not build."""
    (source := tmp_path / "trivial.c").write_text("#include <omp.h>\nint cores(void) { return omp_get_num_procs(); }")
    if build(source) is None:
        pytest.skip("no C compiler with OpenMP")
    assert module.library() is not None


def test_a_compiler_without_openmp_serves_and_a_failed_build_says_why(tmp_path, monkeypatch):
    (compiler := tmp_path / "cc").write_text('#!/bin/sh\ncase " $* " in *" -fopenmp "*) exit 1;; esac\nexec cc "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CC", str(compiler))
    assert fused.library.__wrapped__() is not None
    (source := tmp_path / "broken.c").write_text("#error no such thing")
    with pytest.warns(HarnessWarning, match=r"broken\.c.*no such thing"):
        assert build(source) is None
