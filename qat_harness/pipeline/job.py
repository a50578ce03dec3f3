"""A job: one config taken to a result in a folder, where a failure is a result too and never replaces a success."""

import traceback
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock
from rich.console import Console

from qat_harness.errors import ExportError, HarnessError, error_text
from qat_harness.pipeline.config.schema import LoggerConfig, RunConfig, normalized
from qat_harness.pipeline.folder import LOG, MODEL, RunFolder
from qat_harness.pipeline.watching.log import logging_to
from qat_harness.pipeline.watching.progress import Bars
from qat_harness.results import FAILED_RERUN, FILE, Result, reported, write_result


def _lacks_file_val(result: Result) -> bool:
    """Older results scored their files on the test split only."""
    return reported(result, "val").source != reported(result, "test").source


def _attempt(result: Result, folder: RunFolder, sweep: str | None, search: bool, console: Console) -> Result:
    """Fills in `result` as it goes, so that a failure leaves in it what was done."""
    from qat_harness.numerics.paging import is_large, weight_bytes
    from qat_harness.pipeline.caching.cache import Cache
    from qat_harness.pipeline.caching.origin import fingerprint, origin
    from qat_harness.pipeline.caching.room import check_room
    from qat_harness.pipeline.ranks.team import Team
    from qat_harness.pipeline.run import run
    from qat_harness.pipeline.setup.workbench import Workbench
    from qat_harness.pipeline.stages.runner import Stages
    from qat_harness.pipeline.watching.tracking import tracking

    config, earlier = result["config"], folder.success
    with logging_to(folder.path / LOG, console):
        tracker = tracking(LoggerConfig.parse(config.get("logger"), "logger"), folder.path, config, sweep)
        try:
            bench = Workbench.prepare(RunConfig.parse(config))
        except Exception:
            if sweep is None:
                raise
            with tracker:  # a sweep's invalid point still gets its tracker run
                raise
        result |= {"fingerprint": fingerprint(bench), "origin": origin(bench)}
        current = earlier is not None and earlier.get("fingerprint") == result["fingerprint"]
        if sweep is not None and earlier and current and not (search and _lacks_file_val(earlier)):
            folder.finish()
            return earlier | {"skipped": True}
        folder.write_config(config)
        cache = Cache(Path(bench.config.cache_dir or folder.cache).expanduser())
        if is_large(bench.start):
            check_room(bench.config, weight_bytes(bench.start), cache.folder)
        bars = Bars(console, bench.config.trainer.progress_bar, transient=sweep is not None)
        with tracker as logger, closing(Team(bench)) as team:
            run(Stages(team, cache, logger, bars), folder.staging, result)
            folder.publish(result)
        folder.finish()
    return result


def run_job(
    config: dict[str, Any], path: Path, console: Console, sweep: str | None = None, search: bool = False
) -> Result:
    """`sweep` names the sweep that the job belongs to; there, a point that is already done is not run again.

    To a `search`, a point is done only if its file was scored on the validation split.
    """
    config = normalized(config) if sweep else RunConfig.parse(config).plain()  # before the slow imports
    path.mkdir(parents=True, exist_ok=True)
    folder = RunFolder(path)
    result: Result = {"status": "ok", "config": config, "environment": {}, "stages": {}, "deployed": {}}
    with FileLock(path / ".lock"):
        try:
            folder.claim(config)
            return _attempt(result, folder, sweep, search, console)
        except Exception as error:
            failed = result | {"status": "failed", "error": error_text(error), "traceback": traceback.format_exc()}
            has_model, recorded = (folder.staging / MODEL).exists(), False
            with suppress(OSError, HarnessError):  # the first error says more than that this fails too
                recorded = folder.record_failure(failed)
                if sweep is not None and not recorded:
                    write_result(path, failed, FAILED_RERUN)
            if has_model and recorded and isinstance(error, ExportError):
                raise ExportError(f"{error} {path} has {MODEL}, and the stages' scores in {FILE}.") from error
            raise
