"""How much disk a large model's run takes, said before it takes any."""

import shutil
import warnings
from pathlib import Path

from qat_harness.errors import HarnessWarning, RunError
from qat_harness.pipeline.caching.cache import entries
from qat_harness.pipeline.config.schema import RunConfig
from qat_harness.report import wording

_RANGES = 0.2  # of the weights, at most: those of blocks of 32 beside bfloat16
_OPTIMIZING = 8  # of bfloat16 weights: float32 ones, their best so far, and Adam's two moments


def disk_needed(config: RunConfig, weights: int) -> tuple[int, int]:
    """At most: the bytes that stay in the cache, and the others, which are the run's files and its scratch."""
    prunes, quantizes = config.sparsity.pattern is not None, config.quant.quantizes
    repeated = [each for each, runs in ((config.sparsity, prunes), (config.qat, quantizes)) if runs and each.epochs]
    stages = 1 + prunes + quantizes + (quantizes and config.qat.epochs > 0) + len(repeated)
    resumes = any(each.epochs > 1 for each in (config.train, *repeated))
    stored = weights * (1 + _RANGES * quantizes + prunes / 2)
    scratch = config.trainer.ranks + 2 + resumes * (1 if config.qat.lora_rank else _OPTIMIZING)
    return int(stages * stored), int(stored + weights * (scratch + len(config.export)))


def check_room(config: RunConfig, weights: int, folder: Path) -> None:
    """Refuses a run that cannot fit even if the cache's entries all turn out to be its own."""
    folder.mkdir(parents=True, exist_ok=True)
    (kept, others), free = disk_needed(config, weights), shutil.disk_usage(folder).free
    said = (
        f"This run may take {wording.size(kept + others)} of disk, of which {wording.size(kept)} stay in {folder}. "
        f"{wording.size(free)} are free there."
    )
    if free + sum(each.stat().st_size for each in entries(folder)) < kept + weights:
        raise RunError(f"{said} Free some, or set cache_dir to another disk.")
    warnings.warn(said, HarnessWarning, stacklevel=2)
