"""A job: one config taken to a result in a folder, where a failure is a result too and never replaces a success."""

import logging
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from rich.console import Console

from qat_harness.errors import HarnessError, HarnessWarning, RunError
from qat_harness.files import write_text
from qat_harness.pipeline.config import LoggerConfig, RunConfig
from qat_harness.pipeline.progress import Bars
from qat_harness.results import FILE, Result, identity, read_result, write_result


def error_text(error: BaseException) -> str:
    if isinstance(error, HarnessError):
        return str(error)
    return f"{type(error).__name__}: {error}"


def normalized(config: dict[str, Any]) -> dict[str, Any]:
    """With every default filled in, if it is valid."""
    with suppress(HarnessError):
        return RunConfig.parse(config).plain()
    return config


@contextmanager
def _logging_to(path: Path, console: Console) -> Iterator[None]:
    """Libraries' messages and warnings go to the run's log. Only our own warnings reach the terminal too."""
    path.parent.mkdir(parents=True, exist_ok=True)
    handler = logging.FileHandler(path, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(name)s: %(message)s"))
    loggers = [
        logging.getLogger(name) for name in ("pytorch_lightning", "lightning_fabric", "huggingface_hub", "torch")
    ]
    loggers += [logging.getLogger(), log := logging.getLogger("qat_harness")]
    saved = [(logger.handlers, logger.propagate) for logger in loggers]

    def show(message: Any, category: type[Warning], *_: Any, **__: Any) -> None:
        log.warning("%s: %s", category.__name__, message)
        if issubclass(category, HarnessWarning):
            console.print(f"Warning: {message}", style="yellow", markup=False)

    try:
        for logger in loggers:
            logger.handlers, logger.propagate = [handler], False
        with warnings.catch_warnings():
            warnings.showwarning = show
            yield
    finally:
        for logger, (handlers, propagate) in zip(loggers, saved, strict=True):
            logger.handlers, logger.propagate = handlers, propagate
        handler.close()


def _earlier_success(folder: Path, config: dict[str, Any]) -> Result | None:
    earlier = read_result(folder / FILE) if (folder / FILE).exists() else None
    if earlier is None or earlier["status"] != "ok":
        return None
    if identity(normalized(earlier["config"])) != identity(config):
        raise RunError(f"{folder} holds a different run, which is left as it is. Choose another output_dir.")
    return earlier


def _attempt(
    config: dict[str, Any], folder: Path, sweep: str | None, earlier: Result | None, console: Console
) -> Result:
    if sweep is None:
        RunConfig.parse(config)  # before the slow imports; a sweep's invalid point still gets its tracker run
    from qat_harness.data.base import digest
    from qat_harness.pipeline.run import run
    from qat_harness.pipeline.tracking import tracking
    from qat_harness.pipeline.workbench import Workbench

    with _logging_to(folder / "run.log", console):
        tracker = tracking(LoggerConfig.parse(config.get("logger"), "logger"), folder, config, sweep)
        try:
            bench = Workbench.prepare(RunConfig.parse(config))
        except Exception:
            if sweep is None:
                raise
            with tracker:
                raise
        fingerprint = digest(bench.context)
        if sweep is not None and earlier is not None and earlier.get("fingerprint") == fingerprint:
            return earlier | {"skipped": True}
        write_text(folder / "config.yaml", OmegaConf.to_yaml(config))
        with tracker as logger:
            found = run(
                bench, folder, logger, Bars(console, bench.config.trainer.progress_bar, transient=sweep is not None)
            )
            result = {"status": "ok", "config": config, "fingerprint": fingerprint} | found
            write_result(folder, result)
    return result


def run_job(config: dict[str, Any], folder: Path, console: Console, sweep: str | None = None) -> Result:
    """`sweep` names the sweep that the job belongs to; there, a point that is already done is not run again."""
    config = normalized(config)
    earlier = _earlier_success(folder, config)
    try:
        return _attempt(config, folder, sweep, earlier, console)
    except Exception as error:
        if earlier is None:
            failed = {"status": "failed", "error": error_text(error), "traceback": traceback.format_exc()}
            with suppress(OSError):  # the first error says more than that the folder cannot be written either
                write_result(folder, failed | {"config": config, "environment": {}, "stages": {}, "deployed": {}})
        raise
