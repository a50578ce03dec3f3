"""What every target in the table must do."""

import copy
import os
import subprocess
import sys

import pytest
import torch

from qat_harness.targets import TARGETS, exports, target_named
from qat_harness.targets.base import Subject
from tests.helpers import Residual, error, images, quantized
from tests.language import decoder, tokens


@pytest.mark.parametrize("name", [name for name in TARGETS if target_named(name).for_language_models])
def test_its_language_model_gives_the_simulations_logits_at_another_length(name, tmp_path):
    target, dense, x = target_named(name), decoder(), tokens()
    if target.why_not_run() and not os.environ.get("CI"):
        pytest.skip(target.why_not_run())
    model = quantized(copy.deepcopy(dense), x, preset="q4_0" if target.rules else "int4_weight_only")
    subject, float_subject = Subject(model, x, decoder), Subject(dense, x, decoder)
    path, float_path = tmp_path / target.file, tmp_path / f"float_{target.file}"
    before = copy.deepcopy(model.state_dict())
    target.write(subject, path)
    target.write_float(float_subject, float_path)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)

    other = tokens(3, 300)
    (found,), (exact,) = target.open(subject, path)(other), target.open_float(float_subject, float_path, 1)(other)
    assert error(exact, dense(other).logits) < 5e-3
    assert error(found, model(other).logits) < error(model(other).logits, exact) / 5
    assert target.disagreement(subject, path, always=False) is None
    assert target.disagreement(float_subject, path, always=False) is not None


@pytest.mark.parametrize("name", [name for name in TARGETS if not target_named(name).for_language_models])
def test_its_file_gives_the_simulations_outputs_at_another_batch_size(name, tmp_path):
    target, dense, x = target_named(name), Residual().eval(), images()
    model = quantized(copy.deepcopy(dense), x, *([f"target={name}"] if target.rules else []))
    subject, float_subject = Subject(model, x, Residual), Subject(dense, x, Residual)
    path, float_path = tmp_path / target.file, tmp_path / f"float_{target.file}"
    before = copy.deepcopy(model.state_dict())
    target.write(subject, path)
    target.write_float(float_subject, float_path)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)

    other = images(3)
    (found,), (exact,) = target.open(subject, path)(other), target.open_float(float_subject, float_path, 1)(other)
    assert error(exact, dense(other)) < 1e-5
    assert error(found, model(other)) < error(model(other), exact) / 3
    assert target.disagreement(subject, path, always=False) is None
    assert sum(used.total() for used in target.kernels(subject, path)) >= 4
    assert exports()[target.export].file == target.file


def test_every_target_and_table_loads_without_torch():
    program = """if True:
        import sys
        import qat_harness.formats, qat_harness.methods, qat_harness.tasks
        from qat_harness.targets import exports
        assert exports() and "torch" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", program], check=True)
