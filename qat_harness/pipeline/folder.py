"""A run's folder. Neither a user's file nor an earlier success is ever replaced by mistake."""

import shutil
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from qat_harness.errors import RunError
from qat_harness.files import write_text
from qat_harness.pipeline.config.schema import normalized
from qat_harness.results import FAILED_RERUN, FILE, Result, identity, read_result, write_result
from qat_harness.targets import exports

LOG, CONFIG, MODEL = "run.log", "config.yaml", "model.pt"
_PLOTS = ("accuracy_by_stage", "amax_by_layer", "activation_histograms", "sensitivity", "files", "differences")
_PRESETS = ("chosen", "max_drop", "mixed_precision")


def products() -> list[str]:
    """Every file that a run may publish, but for its result."""
    plots = [f"plots/{name}.png" for name in _PLOTS]
    presets = [f"quant/{name}.yaml" for name in _PRESETS]
    exported = [path.as_posix() for target in exports().values() for path in target.usual_files(Path(target.file))]
    return [CONFIG, MODEL, *exported, *plots, *presets]


class RunFolder:
    """Files are made in `staging`, and move into the folder once all are there."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._unfinished = path / ".unfinished"  # also tells that a run has begun here
        self.staging = self._unfinished / "files"
        self.cache = self._unfinished / "cache"  # for a run with no cache_dir
        self._result: Result | None = None
        self._claimed = False

    @property
    def success(self) -> Result | None:
        """The result that the folder holds, unless it is a failure."""
        return self._result if self._result and self._result["status"] == "ok" else None

    @property
    def _published(self) -> list[str]:
        """An older success does not list its files."""
        return (self._result or {}).get("files", products() if self.success else [])

    def _holds_config(self, config: dict[str, Any]) -> bool:
        """All that shows of a run that an older release began here, and that was stopped."""
        try:
            stored: Any = OmegaConf.to_container(OmegaConf.load(self.path / CONFIG))
            return identity(normalized(stored)) == identity(config)
        except Exception:  # there is none, or it is the user's and may hold anything
            return False

    def _refuse_foreign(self, names: list[str]) -> None:
        begun = self._result is not None or self._unfinished.exists()
        ours = [*self._published, LOG, CONFIG] if begun else []
        for name in names:
            if name not in ours and (self.path / name).exists():
                raise RunError(f"{self.path} has a {name} that no run left there. Choose another output_dir.")

    def claim(self, config: dict[str, Any]) -> None:
        """Refuses a folder that holds another run, or a file of the user's that this run might replace."""
        if (self.staging / FILE).exists():  # the last attempt was killed while it published
            self._move_staged()
        if (self.path / FILE).exists():
            self._result = read_result(self.path / FILE)
        elif self._holds_config(config):
            self._unfinished.mkdir(exist_ok=True)
        if self.success is None:
            log = self.path / LOG
            is_log_empty = log.is_file() and log.stat().st_size == 0  # as the shell leaves it for `> run.log`
            self._refuse_foreign(products() if is_log_empty else [*products(), LOG])
        elif identity(normalized(self.success["config"])) != identity(config):
            raise RunError(f"{self.path} holds a different run, which is left as it is. Choose another output_dir.")
        shutil.rmtree(self.staging, ignore_errors=True)
        self._unfinished.mkdir(exist_ok=True)
        self._claimed = True

    def write_config(self, config: dict[str, Any]) -> None:
        write_text((self.staging if self._published else self.path) / CONFIG, OmegaConf.to_yaml(config))

    def _staged(self) -> list[str]:
        return sorted(path.relative_to(self.staging).as_posix() for path in self.staging.rglob("*") if path.is_file())

    def _move_staged(self) -> None:
        """Renaming needs no space. The result goes last, so a folder that has one has every other file too."""
        for name in sorted(self._staged(), key=lambda name: name == FILE):
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.staging / name).replace(self.path / name)

    def publish(self, result: Result) -> None:
        """Files of the result before it go, so that none can be taken for this one's."""
        files = sorted({CONFIG, *self._staged()} - {FILE})
        self._refuse_foreign(files)
        outdated = set((self._result or {}).get("files", [])).intersection(products()).difference(files)
        result = result | {"files": files}
        write_result(self.staging, result)
        for name in outdated:
            (self.path / name).unlink(missing_ok=True)
        self._move_staged()
        self._result = result

    def record_failure(self, failed: Result) -> bool:
        """Keeps the model, if there is one. Returns False if what the folder holds is worth more than this failure."""
        if not self._claimed or self.success:
            return False
        if (self.staging / MODEL).exists():
            self.publish(failed)
        elif self._published:
            return False
        else:
            write_result(self.path, failed)
        (self.path / FAILED_RERUN).unlink(missing_ok=True)
        return True

    def finish(self) -> None:
        """After a success, new or kept."""
        shutil.rmtree(self._unfinished, ignore_errors=True)
        (self.path / FAILED_RERUN).unlink(missing_ok=True)
