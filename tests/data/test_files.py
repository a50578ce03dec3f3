"""IDX, CIFAR and text files."""

import gzip
import hashlib
import pickle
import struct
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
import torch

from qat_harness.data import cifar, idx, text
from qat_harness.data.base import ImageFormat, Sampling
from qat_harness.data.in_memory import image_data, shifted_and_flipped
from qat_harness.errors import DataError

PIXELS, LABELS = np.arange(20 * 16, dtype=np.uint8).reshape(20, 4, 4), np.arange(20, dtype=np.uint8) % 10


def encoded(array, shape=None):
    return bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *(shape or array.shape)) + array.tobytes()


def write_idx(folder, zipped=False):
    folder.mkdir(parents=True, exist_ok=True)
    for name, array in zip(idx._FILES, (PIXELS, LABELS) * 2, strict=True):
        (folder / (name + ".gz" * zipped)).write_bytes(gzip.compress(encoded(array)) if zipped else encoded(array))
    return sorted(folder.iterdir(), key=lambda path: idx._FILES.index(path.stem))


@pytest.fixture
def served(tmp_path):
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "server")) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_the_shipped_subset_is_balanced_and_small():
    train, test = idx.read_fashion_small()
    assert train.labels.bincount().tolist() == [1000] * 10 and test.labels.bincount().tolist() == [200] * 10
    assert idx.FASHION_SMALL.stat().st_size <= 6e6


@pytest.mark.parametrize(("folder", "zipped"), [(".", False), (".", True), ("MNIST/raw", False)])
def test_idx_files_are_read_gzipped_or_not(folder, zipped, tmp_path):
    write_idx(tmp_path / folder, zipped)
    train, _ = idx.read_mnist("mnist", tmp_path)
    assert np.array_equal(train.pixels[:, 0], PIXELS) and np.array_equal(train.labels, LABELS)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        (0, encoded(PIXELS)[:-1], "truncated"),
        (0, encoded(PIXELS, (10**9, 28, 28)), "2 GiB"),
        (0, b"<html>Not found</html>", "not an IDX file"),
        (1, encoded(LABELS[:19]), "20 images, but .* 19 labels"),
        (1, encoded(LABELS + 1), "label 10"),
    ],
)
def test_a_bad_idx_file_is_named(file, content, message, tmp_path):
    path = write_idx(tmp_path)[file]
    path.write_bytes(content)
    with pytest.raises(DataError, match=message) as raised:
        idx.read_mnist("mnist", tmp_path)
    assert path.name in str(raised.value)


def test_only_absent_files_are_downloaded_and_a_damaged_one_is_not_kept(served, tmp_path, monkeypatch):
    files = write_idx(tmp_path / "server", zipped=True)
    monkeypatch.setitem(idx.SOURCES, "mnist", ("raw", served, [hashlib.md5(p.read_bytes()).hexdigest() for p in files]))
    whole = files[3].read_bytes()
    files[3].write_bytes(whole[:-1])
    with pytest.raises(DataError, match="checksum"):
        idx.read_mnist("mnist", tmp_path / "root")
    assert len(list((tmp_path / "root").iterdir())) == 3
    files[0].unlink()
    files[3].write_bytes(whole)
    assert np.array_equal(idx.read_mnist("mnist", tmp_path / "root")[1].labels, LABELS)


@pytest.mark.parametrize("form", ["binary", "python", "archive"])
@pytest.mark.parametrize("name", cifar.SETS)
def test_cifar_is_read_in_each_form(name, form, tmp_path):
    known, pixels = cifar.SETS[name], np.random.RandomState(0).randint(256, size=(20, 3072), dtype=np.uint8)
    (folder := tmp_path / "files" / known.folders[form == "binary"]).mkdir(parents=True)
    for file in (*known.train, known.test):
        if form == "binary":
            coarse = [np.zeros_like(LABELS)] * (name == "cifar100")
            (folder / f"{file}.bin").write_bytes(np.column_stack([*coarse, LABELS, pixels]).tobytes())
        else:
            batch = {b"data": pixels, b"labels" if name == "cifar10" else b"fine_labels": LABELS.tolist()}
            (folder / file).write_bytes(pickle.dumps(batch, 2))
    if form == "archive":
        with tarfile.open(tmp_path / known.archive, "w:gz") as archive:
            archive.add(folder, folder.name)
    train, test = cifar.read_cifar(name, tmp_path if form == "archive" else folder.parent)
    assert len(train.labels) == 20 * len(known.train)
    assert np.array_equal(test.pixels.flatten(1), pixels) and np.array_equal(test.labels, LABELS)


def test_a_cifar_pickle_cannot_call_anything(tmp_path):
    for name in ("train", "test"):
        (tmp_path / name).write_bytes(pickle.dumps(print))
    with pytest.raises(DataError, match=r"refers to builtins\.print"):
        cifar.read_cifar("cifar100", tmp_path)


def test_validation_is_balanced_and_apart_from_training():
    data = image_data(*idx.read_fashion_small(), 10, Sampling(50, 1000, 100), ImageFormat(None, (0.0,), (1.0,)), True)
    train, val = ({bytes(x.numpy()) for batch, _ in split for x in batch} for split in (data.train, data.val))
    assert (len(train), len(val), len(train & val)) == (900, 100, 0)
    assert torch.cat([labels for _, labels in data.val]).bincount().tolist() == [10] * 10


def test_each_image_gets_its_own_shift_and_flip():
    pixels = torch.zeros(400, 2, 12, 12)
    pixels[:, 1, 5, 2] = 1
    moved = {tuple(place) for place in shifted_and_flipped(pixels, flip=True).nonzero()[:, 1:].tolist()}
    assert moved == {(1, row, column) for row in range(3, 8) for column in (*range(5), *range(7, 12))}


PROSE = "Der Bär liest.\nUne ligne de plus.\n" * 40


def text_set(path, content):
    path.write_bytes(content)
    return text.text_data(path, Sampling(batch_size=4), 16, text.as_bytes)


@pytest.mark.parametrize(
    "saved", [PROSE.encode("utf-8-sig"), PROSE.replace("\n", "\r\n").encode(), PROSE[:-1].encode()]
)
def test_text_as_editors_save_it_gives_the_same_data(saved, tmp_path):
    clean = text_set(tmp_path / "a.txt", PROSE.encode())
    assert text_set(tmp_path / "b.txt", saved).fingerprint == clean.fingerprint
    tokens, following = next(iter(clean.test))
    assert torch.equal(tokens[:, 1:], following[:, :-1]) and bytes(tokens[0].tolist()) in PROSE.encode()


@pytest.mark.parametrize(
    ("saved", "message"),
    [(PROSE.encode("utf-16"), "not UTF-8"), (PROSE.encode("cp1252"), "not UTF-8"), (b"", "needs 49")],
)
def test_unusable_text_is_named(saved, message, tmp_path):
    with pytest.raises(DataError, match=message):
        text_set(tmp_path / "a.txt", saved)
