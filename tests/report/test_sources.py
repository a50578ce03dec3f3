"""Tables and plots of results that mix files and simulations, made from the stored version 1 result."""

import io
import json
import math

import pytest
from rich.console import Console

import qat_harness as qh
from qat_harness.cli.report import report
from qat_harness.report import wording
from qat_harness.report.disagreement import disagreements
from qat_harness.report.plots import stages_figure
from qat_harness.report.run_table import print_run
from tests.pipeline.jobs import ROOT

STORED = ROOT / "tests/stored/v1"
RING = "a file disagrees with its simulation"


def made(simulated, bits=4, seed=0, metric="accuracy", **deployed):
    result = json.loads((STORED / "result.json").read_text()) | {"amax": []}
    result["config"]["seed"], result["config"]["quant"]["num_bits"] = seed, bits
    result["stages"]["qat"]["test"] = simulated
    return result | {"metric": metric, "deployed": deployed}


def written(folder, *results):
    for at, result in enumerate(results):
        (folder / str(at)).mkdir()
        (folder / str(at) / "result.json").write_text(json.dumps(result))
    return qh.load_results(folder)


def curves(figure):
    """The heights of each labelled curve in the first panel."""
    axes = figure.axes[0]
    lines = {line.get_label(): line for line in axes.lines} | {bar.get_label(): bar[0] for bar in axes.containers}
    return {label: [round(float(y), 6) for y in line.get_ydata()] for label, line in lines.items()}


def test_a_version_1_result_has_its_files_test_score_and_a_val_marked_as_simulated():
    (row,) = qh.load_results(STORED).to_dict("records")
    assert (row["source"], row["test"]) == ("onnx", row["deployed.onnx.test"])
    assert (row["val_source"], row["val"]) == ("simulated", row["stages.qat.val"])


def test_onnx_counts_before_torch_and_torch_before_the_simulation(tmp_path):
    none, torch = {"simulation_only": "no"}, {"val": 0.61, "test": 0.6, "warning": "Differs."}
    both = made(0.8, 8, torch=torch, onnx={"val": 0.71, "test": 0.7})
    table = written(tmp_path, both, made(0.8, 6, onnx=none, torch=torch), made(0.8, 4, onnx=none))
    assert list(table.source) == ["onnx", "torch", "simulated"]
    assert list(table.test) == [0.7, 0.6, 0.8] and list(table.val) == [0.71, 0.61, 0.822]
    assert list(table.warning.fillna("")) == ["torch: Differs.", "torch: Differs.", ""]


def test_seeds_with_and_without_a_file_are_never_averaged_together(tmp_path, capsys):
    files = [made(0.8, seed=seed, onnx={"test": test}) for seed, test in enumerate((0.2, 0.4))]
    table = written(tmp_path, *files, made(0.8, seed=2, onnx={"simulation_only": "no"}))
    summary = qh.summarize(table)
    assert list(summary.source) == ["simulated", "onnx"] and list(summary.seeds) == [1, 2]
    assert list(summary.test) == pytest.approx([0.8, 0.3])
    drawn = curves(qh.plots.accuracy_by_bits(table))
    assert (drawn["QAT, onnx file"], drawn["QAT, simulated"], drawn["PTQ, simulated"]) == ([30], [80], [82.1])
    report([tmp_path], tmp_path)
    assert "has a row for each source" in " ".join(capsys.readouterr().out.split())


def test_a_file_whose_score_is_not_finite_is_not_hidden_by_the_simulation_or_by_other_seeds(tmp_path):
    results = [made(0.9, 8, 0, onnx={"test": None}), made(0.9, 8, 1, onnx={"test": 0.9})]
    table = written(tmp_path, *results, made(0.5, 4, onnx={"test": 0.5}))
    assert curves(qh.plots.accuracy_by_bits(table))["QAT, onnx file"] == pytest.approx([50, math.nan], nan_ok=True)
    summary = qh.summarize(table)
    assert list(summary["quant.num_bits"]) == [4, 8] and list(summary.test.isna()) == [False, True]
    assert list(summary.tied_with) == [[], []]
    assert stages_figure(results[0]).axes[0].get_xticklabels()[-1].get_text() == "onnx file\n(not finite)"


def test_plots_show_files_ring_those_that_disagree_and_keep_simulations_off_their_front(tmp_path):
    broken = made(0.95, 6, onnx={"test": 0.01, "warning": "Differs."})
    table = written(tmp_path, made(0.7, 8, onnx={"test": 0.69}), broken, made(0.9, 4))
    fronts = curves(qh.plots.pareto(table))
    assert (fronts["Pareto front, exported files"], fronts["Pareto front, simulated"]) == ([69], [90])
    bits, stages = curves(qh.plots.accuracy_by_bits(table)), curves(stages_figure(broken))
    assert bits["QAT, onnx file"] == [1, 69] and stages["simulated"][-1] == 95
    assert fronts[RING] == bits[RING] == stages[RING] == stages["exported file"] == [1]


def test_a_file_that_was_not_timed_stands_beside_one_that_was(tmp_path, capsys):
    file = {"test": 0.7, "agreement": 1.0, "bytes": 20_000}
    timed = made(0.7, torch=file | {"latency_ms": 2.0, "float_latency_ms": 5.0})
    table = written(tmp_path, timed, made(0.7, 8, onnx=file | {"ran_in": "ONNX Runtime"}))
    assert qh.plots.pareto(table).axes[1].get_xlabel() == "latency in torch integer (ms), measured"
    report([tmp_path], tmp_path)
    said = " ".join(capsys.readouterr().out.split())
    assert "torch 70.00% 100.00% 20 kB 2.00 ms 2.50×" in said and "onnx 70.00% 100.00% 20 kB – –" in said
    assert "size and speed-up" in (tmp_path / "report.html").read_text()


def test_without_qat_the_ptq_curve_is_the_files(tmp_path):
    result = made(0.8, onnx={"test": 0.25})
    del result["stages"]["qat"]
    drawn = curves(qh.plots.accuracy_by_bits(written(tmp_path, result)))
    assert drawn["PTQ, onnx file"] == [25] and "PTQ, simulated" not in drawn


def test_a_table_with_no_source_column_counts_as_simulated(tmp_path):
    older = written(tmp_path, made(0.8)).drop(columns=["source", "val_source", "warning"])
    assert list(qh.summarize(older).source) == ["simulated"]
    assert curves(qh.plots.accuracy_by_bits(older))["QAT, simulated"] == [80]


@pytest.mark.parametrize(
    ("metric", "simulated", "deployed", "gross"),
    [
        ("accuracy", 0.8, 0.8, False),
        ("accuracy", 0.8, 0.75, False),
        ("accuracy", 0.1, 0.08, False),
        ("accuracy", 0.8, 0.74, True),
        ("accuracy", 0.5, 0.8, True),
        ("perplexity", 30, 31, False),
        ("perplexity", 30, 32, True),
        ("perplexity", 30, None, True),
    ],
)
def test_only_a_gap_that_rounding_ties_cannot_explain_is_gross(metric, simulated, deployed, gross):
    (found,) = disagreements(made(simulated, metric=metric, onnx={"test": deployed, "warning": "Differs."}))
    assert found.gross == gross


def test_a_mild_warning_is_shown_and_stays_text(tmp_path, capsys):
    written(tmp_path, made(0.8, onnx={"test": 0.8, "warning": "At <b>[red]fc</b>."}))
    report([tmp_path], tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert "Warning: seed=0: The onnx file scores 80.00%, and its simulation 80.00%. At <b>[red]fc</b>." in (
        capsys.readouterr().out
    )
    assert "1 exported file(s) disagree" in page and "At &lt;b&gt;[red]fc" in page


def test_agreement_is_shown_as_a_percentage():
    assert (wording.score(0.975, "agreement"), wording.change(-0.025, "agreement")) == ("97.50%", "-2.50")


@pytest.mark.parametrize(("ptq", "predictions", "remarks"), [(0.5, 10, 2), (0.49, 100, 0)])
def test_a_runs_table_says_when_qat_had_nothing_to_win_and_when_the_test_split_is_small(ptq, predictions, remarks):
    result = json.loads((STORED / "result.json").read_text())
    stages = result["stages"]
    stages["sparse"] = stages["float"] | {"val": 0.5}
    stages["ptq"]["val"] = ptq
    stages["qat"] |= {"best_epoch": 0, "history": [{}]}
    result["deployed"]["onnx"]["predictions"] = predictions
    print_run(Console(file=(printed := io.StringIO()), width=400), result)
    assert sum(each in printed.getvalue() for each in ("nothing to win back", "only 10 predictions")) == remarks
