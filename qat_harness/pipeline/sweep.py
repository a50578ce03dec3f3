"""A sweep on top of Hydra's multirun: where each point goes, and which of them failed."""

import gc
from pathlib import Path
from typing import Any, ClassVar

from hydra.experimental.callback import Callback
from omegaconf import DictConfig
from rich.console import Console

from qat_harness.errors import error_text
from qat_harness.pipeline.composition import folder_name
from qat_harness.pipeline.job import normalized, run_job
from qat_harness.report import wording
from qat_harness.results import FILE, final_stage, identity, is_incidental, read_result


def run_point(config: dict[str, Any], sweep: Path, overrides: list[str], console: Console) -> float | None:
    """Returns what a search maximises: the final validation metric, negated if lower is better. None if it failed."""
    key = identity(normalized(config))
    folder = next(sweep.glob(f"*-{key}"), sweep / f"{folder_name(overrides)}-{key}")
    label = " ".join(each for each in overrides if not is_incidental(each.partition("=")[0]))
    try:
        result = run_job(config | {"output_dir": str(folder)}, folder, console, sweep=sweep.resolve().name)
    except Exception as error:
        console.print(f"failed  {label}: {error_text(error)}", style="red", markup=False, soft_wrap=True)
        return None
    finally:
        gc.collect()  # models and trainers hold cycles, and would pile up between full collections
    final = result["stages"][final_stage(result)]
    state, score = "kept" if result.get("skipped") else "done", wording.score(final["test"], result["metric"])
    console.print(f"{state:<8}{label}: {score}", markup=False, soft_wrap=True)
    return None if final["val"] is None else final["val"] * (1 if result["higher_is_better"] else -1)


class SweepWatch(Callback):
    """Tells the command where Hydra put its sweep. Jobs may run on other machines, so failures are read from there."""

    _started: ClassVar["SweepWatch | None"] = None

    @classmethod
    def take(cls) -> "SweepWatch | None":
        started, cls._started = cls._started, None
        return started

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        self.folder = Path(config.hydra.sweep.dir)
        self._before = self._results()
        SweepWatch._started = self

    def _results(self) -> set[tuple[Path, int]]:
        return {(path, path.stat().st_mtime_ns) for path in self.folder.glob(f"*/{FILE}")}

    def failures(self) -> int:
        """Those of this invocation: a mistyped point of an earlier one does not count for ever."""
        return sum(read_result(path)["status"] != "ok" for path, _ in self._results() - self._before)
