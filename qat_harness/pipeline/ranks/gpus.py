"""Jobs that share a machine spread over its GPUs."""

import functools
import getpass
import itertools
import tempfile
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout


@functools.cache
def claim(gpus: int) -> tuple[int, FileLock]:
    """The GPU that the fewest of this user's processes have claimed. The claim lasts until this one ends."""
    folder = Path(tempfile.gettempdir(), f"qat_harness-{getpass.getuser()}")
    folder.mkdir(exist_ok=True)
    for turn in itertools.count():
        with suppress(Timeout):
            (lock := FileLock(folder / f"gpu-{turn % gpus}-{turn // gpus}.lock")).acquire(blocking=False)
            break
    return turn % gpus, lock
