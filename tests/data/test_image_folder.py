import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

from qat_harness.data.base import ImageFormat, Sampling
from qat_harness.data.image_folder import image_folder
from qat_harness.data.sharing import share
from qat_harness.errors import DataError, HarnessWarning
from tests.pictures import write_pictures

UNIT = ImageFormat(8, (0.0,) * 3, (1.0,) * 3)
KINDS = [("L", "png"), ("RGBA", "PNG"), ("P", "gif"), ("RGB", "JPG"), ("CMYK", "tiff")] * 2


def fill(root):
    """Class 0 is dark and class 1 is light, in every mode."""
    for name, grey in (("Bär", 51), ("猫", 204)):
        (root / name / ".ipynb_checkpoints").mkdir(parents=True)
        for stray in (".DS_Store", "._0.png", "Thumbs.db"):
            (root / name / stray).write_bytes(b"\0")
        for at, (mode, extension) in enumerate(KINDS):
            Image.new("RGB", (12, 9), (grey,) * 3).convert(mode).save(root / name / f"é{at}.{extension}")
    return root


def everything(loader):
    return [torch.cat(each) for each in zip(*loader, strict=True)]


@pytest.mark.parametrize(("folders", "counts"), [([""], [16, 2, 2]), (["train", "Val", "test"], [20, 20, 20])])
def test_ordinary_folders_are_read_and_split(folders, counts, tmp_path):
    for folder in folders:
        fill(tmp_path / folder)
    data = image_folder(tmp_path, Sampling(batch_size=2), UNIT)
    splits = [everything(each) for each in (data.train, data.val, data.test)]
    assert data.num_classes == 2 and [len(labels) for _, labels in splits] == counts
    for pixels, labels in splits:
        assert (pixels - (0.2 + 0.6 * labels)[:, None, None, None]).abs().max() < 0.01


def test_batches_depend_neither_on_workers_nor_on_how_they_are_shared(tmp_path):
    for path in fill(tmp_path).glob("*/é*"):
        Image.fromarray(np.random.randint(256, size=(9, 12, 3), dtype=np.uint8)).save(path)

    def batches(loader, picks=slice(0, 8, 1)):
        torch.manual_seed(1)
        return [x.tolist() for x, _ in share(loader, picks)]

    alone, helped = (image_folder(tmp_path, Sampling(2, augment=True, num_workers=n), UNIT).train for n in (0, 2))
    assert batches(alone) == batches(helped)
    for loader in (alone, list(alone), DataLoader([(torch.tensor(at), 0) for at in range(16)], 2, shuffle=True)):
        assert batches(loader, slice(1, 8, 2)) == batches(loader)[1::2]


def test_an_empty_class_folder_is_named(tmp_path):
    (fill(tmp_path) / "dogs").mkdir()
    with pytest.raises(DataError, match="dogs has no images"):
        image_folder(tmp_path, Sampling(), UNIT)


@pytest.mark.parametrize("kept", [0, 200])
def test_a_corrupt_image_is_named(kept, tmp_path):
    path = fill(tmp_path) / "猫" / "broken.png"
    Image.effect_noise((64, 64), 50).save(path)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(DataError, match=r"^The image .*broken\.png cannot be read"):
        data = image_folder(tmp_path, Sampling(1, num_workers=1), UNIT)
        for loader in (data.train, data.val, data.test):
            list(loader)


@pytest.mark.parametrize(
    ("folders", "counts"), [([""], [16, 2, 2]), (["train", "val"], [18, 2, 20]), (["Train", "val", "test"], [20] * 3)]
)
def test_images_with_no_class_folders_have_no_labels(folders, counts, tmp_path):
    for folder in folders:
        write_pictures(tmp_path / folder, 20)
        (tmp_path / folder / ".thumbnails").mkdir()
        (tmp_path / folder / "notes.txt").touch()
    data = image_folder(tmp_path, Sampling(batch_size=2), UNIT)
    assert not data.labelled and data.num_classes is None
    assert [len(everything(each)[0]) for each in (data.train, data.val, data.test)] == counts


def test_a_class_may_be_called_train_and_loose_images_beside_classes_are_named(tmp_path):
    for folder in ("", "bus", "train"):
        write_pictures(tmp_path / folder, 3)
    with pytest.warns(HarnessWarning, match=r"3 image\(s\) lie beside the class folders.*000\.jpg"):
        assert image_folder(tmp_path, Sampling(), UNIT).num_classes == 2


def test_a_folder_with_no_images_is_named(tmp_path):
    with pytest.raises(DataError, match=f"{tmp_path.name} has no images"):
        image_folder(tmp_path, Sampling(), UNIT)
