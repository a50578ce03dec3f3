"""Fetches a data set's file, once, when it is absent."""

import hashlib
import shutil
import urllib.request
from pathlib import Path

from qat_harness.errors import DataError
from qat_harness.files import replacing


def download(url: str, md5: str, path: Path) -> Path:
    try:
        with replacing(path) as scratch:
            with urllib.request.urlopen(url, timeout=30) as response, scratch.open("wb") as file:
                shutil.copyfileobj(response, file)
            with scratch.open("rb") as written:
                if hashlib.file_digest(written, "md5").hexdigest() != md5:
                    raise DataError(f"The download from {url} is damaged: its checksum is wrong.")
    except OSError as error:
        raise DataError(
            f"{path} is absent, and downloading it from {url} failed ({error}). Point dataset.root at a copy."
        ) from None
    return path
