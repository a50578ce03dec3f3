import re

import nbclient
import nbformat
import pytest

import qat_harness as qh
from tests import language
from tests.pipeline.jobs import ROOT

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_draws_its_plots(path, tmp_path):
    (tmp_path / "notebooks").mkdir()
    (tmp_path / "train.py").symlink_to(ROOT / "train.py")
    small = f'name = \\\\"{language.saved(tmp_path / "decoder", outliers=30)}\\\\"'  # in a pretrained model's place
    written = re.sub(r'name = \\"[\w-]+/[\w-]+\\"', small, path.read_text())
    notebook = nbclient.execute(nbformat.reads(written, 4), cwd=tmp_path / "notebooks", timeout=600)
    shown = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ())]
    assert sum("image/png" in each for each in shown) == path.read_text().count("qh.plots.")
    assert any("<table" in each.get("text/html", "") for each in shown)


def test_a_plot_of_nothing_says_so():
    results = qh.load_results(ROOT / "tests" / "stored" / "v1")
    with pytest.raises(qh.HarnessError, match="no successful quantized run"):
        qh.plots.pareto(results.assign(status="failed"))
