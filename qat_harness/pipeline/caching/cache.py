"""The stage cache: one file for each artifact, named by a hash of everything that went into it."""

import hashlib
import json
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock

from qat_harness.errors import CheckpointError, HarnessWarning

Artifact = dict[str, Any]
VERSION = 1  # of the entries' own layout
_ENTRY = re.compile(r"[a-z_]+-[0-9a-f]{24}\.pt|tokens-[0-9a-f]{24}\.bin")


def entries(folder: Path) -> Iterator[Path]:
    """Only the cache's own files, in case the folder holds others."""
    return (path for path in sorted(folder.glob("*-*")) if _ENTRY.fullmatch(path.name))


def _lock(entry: Path) -> FileLock:
    """Held through the operating system, which releases it when its holder is killed."""
    (entry.parent / "locks").mkdir(parents=True, exist_ok=True)
    return FileLock(entry.parent / "locks" / f"{entry.stem}.lock")


def clear(found: Iterable[Path]) -> None:
    """Waits for any job that is reading an entry."""
    for entry in found:
        with _lock(entry):
            entry.unlink(missing_ok=True)


class Cache:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def get(self, stage: str, inputs: dict[str, Any], compute: Callable[[Path], Artifact]) -> tuple[Artifact, bool]:
        """The artifact, and whether it was there already. Jobs that want the same one wait for the first.

        `compute` is given a path at which to keep its unfinished work, and where an earlier try may have left some.
        """
        from qat_harness.checkpoint import read_shared, write_tensors
        from qat_harness.numerics import paging

        key = hashlib.sha256(json.dumps([VERSION, inputs], sort_keys=True).encode()).hexdigest()[:24]
        entry = self.folder / f"{stage}-{key}.pt"
        unfinished = self.folder / f"{stage}_unfinished-{key}.pt"
        with _lock(entry):
            try:
                stored = read_shared(entry) if entry.exists() else None
            except CheckpointError:
                stored = None
            if isinstance(stored, dict) and stored.get("key") == key:
                unfinished.unlink(missing_ok=True)
                return stored["artifact"], True
            if entry.exists():
                warnings.warn(
                    f"The cache entry {entry} is damaged, so it is computed again.", HarnessWarning, stacklevel=2
                )
            for scratch in self.folder.glob(f".*-{key}.pt"):  # left by a job that was killed while writing
                scratch.unlink()
            artifact = compute(unfinished)
            write_tensors({"key": key, "artifact": artifact}, entry)
            unfinished.unlink(missing_ok=True)
            if paging.is_large_file(entry):
                artifact = read_shared(entry, is_checked=True)["artifact"]
        return artifact, False
