import numpy as np
import pytest
from PIL import Image
from PIL.ExifTags import Base as Tag

from qat_harness.data.catalogue import IGNORED
from qat_harness.data.masks import read_masks
from qat_harness.errors import DataError, HarnessWarning

pytestmark = pytest.mark.filterwarnings("error::qat_harness.errors.HarnessWarning")

VALUES = [[0, 1, 2], [2, 0, 255]]
LABELS = [[0, 1, 2], [2, 0, IGNORED]]


def grey(values=VALUES, dtype=np.uint8):
    return Image.fromarray(np.array(values, dtype))


def with_palette():
    image = grey()
    image.putpalette([channel for index in range(256) for channel in (255 - index, 7, index)])
    return image


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            (root / name).write_text(content, encoding="utf-8")
        else:
            content.save(root / name)
    return root


def write_masks(root, *masks):
    for at, mask in enumerate(masks):
        write(root, {f"images/{at}.jpg": Image.new("RGB", mask.size), f"masks/{at}.png": mask})
    return root


def labels(catalogue):
    return [sample.labels().tolist() for sample in catalogue.splits["train"]]


@pytest.mark.parametrize(
    "mask", [grey(), grey(dtype=np.uint16), with_palette(), *map(grey().convert, ["RGB", "RGBA", "LA"])]
)
def test_every_kind_of_mask_gives_its_values(tmp_path, mask):
    catalogue = read_masks(write_masks(tmp_path, mask))
    (sample,) = catalogue.splits["train"]
    assert (catalogue.classes, catalogue.named, sample.size) == (["0", "1", "2"], False, (3, 2))
    assert (sample.labels().tolist(), sample.labels().dtype) == (LABELS, np.int64)


@pytest.mark.parametrize("mode", ["1", "L", "RGB"])
def test_black_and_white_masks_are_binary(tmp_path, mode):
    catalogue = read_masks(write_masks(tmp_path, grey([[0, 255]]).convert(mode), grey([[0, 0]])))
    assert (catalogue.classes, labels(catalogue)) == (["0", "1"], [[[0, 1]], [[0, 0]]])


def test_instance_numbers_are_warned_of_until_they_are_read_as_binary(tmp_path):
    write_masks(tmp_path, grey([[0, 1, 255]]), grey([[0, 1, 2]]))
    with pytest.warns(HarnessWarning, match="dataset.binary=true"):
        read_masks(tmp_path)
    catalogue = read_masks(tmp_path, binary=True)
    assert (catalogue.classes, labels(catalogue)) == (["0", "1"], [[[0, 1, IGNORED]], [[0, 1, 1]]])


@pytest.mark.parametrize(
    ("values", "binary", "message"),
    [([[0, 64, 128]], False, "129 classes"), ([[0, 90, 255, 255]], True, "dataset.ignore_value=null")],
)
def test_values_that_look_like_shades_are_warned_of(tmp_path, values, binary, message):
    with pytest.warns(HarnessWarning, match=message):
        read_masks(write_masks(tmp_path, grey(values)), binary=binary)


@pytest.mark.parametrize(("ignore_value", "expected"), [(0, [IGNORED, 1, 3]), (None, [0, 1, 3])])
def test_the_ignored_value_is_a_setting(tmp_path, ignore_value, expected):
    catalogue = read_masks(write_masks(tmp_path, grey([[0, 1, 3]])), ignore_value)
    assert (catalogue.classes, labels(catalogue)) == (["0", "1", "2", "3"], [[expected]])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("classes.txt", "\ufeffsky\r\n road \r\nred car\r\nbus\r\n\r\n"),
        ("labelmap.txt", "# label:color_rgb:parts:actions\nsky:0,0,0::\nroad:1,2,3::\nred car:9,0,0::\nbus:4,4,4::\n"),
    ],
)
def test_a_file_names_the_classes(tmp_path, name, content):
    catalogue = read_masks(write(write_masks(tmp_path, grey()), {name: content}))
    assert (catalogue.classes, catalogue.named, labels(catalogue)) == (
        ["sky", "road", "red car", "bus"],
        True,
        [LABELS],
    )


def test_a_mask_belongs_to_the_upright_image(tmp_path):
    write_masks(tmp_path, grey())
    exif = Image.Exif()
    exif[Tag.Orientation] = 6
    Image.new("RGB", (2, 3)).save(tmp_path / "images/0.jpg", exif=exif)
    assert read_masks(tmp_path).splits["train"][0].size == (3, 2)


@pytest.mark.parametrize(
    "pairs",
    [
        {"train": ("PNGImages/a.png", "PedMasks/a_mask.png")},
        {"train": ("images/x/a.b.JPG", "gt/x/a.b.png")},
        {"train": ("train/images/a.jpg", "train/labels/a.png"), "val": ("valid/images/a.jpg", "valid/labels/a.png")},
        {"train": ("images/training/a.jpg", "annotations/train/a.png"), "val": ("images/val/a.jpg", "masks/val/a.png")},
        {"train": ("train_images/a.jpg", "train_masks/a.png"), "test": ("test_images/a.jpg", "test_masks/a.png")},
    ],
)
def test_each_layout_pairs_its_files(tmp_path, pairs):
    write(tmp_path, {name: grey() for pair in pairs.values() for name in pair} | {"Annotation/a.txt": "boxes"})
    found = {split: [(each.path, each.mask) for each in part] for split, part in read_masks(tmp_path).splits.items()}
    assert found == {split: [(tmp_path / image, tmp_path / mask)] for split, (image, mask) in pairs.items()}


@pytest.mark.parametrize("root", ["", "VOCdevkit", "VOCdevkit/VOC2012"])
def test_voc_follows_its_lists(tmp_path, root):
    files = {f"JPEGImages/{name}.jpg": grey() for name in "abcd"}
    files |= {f"SegmentationClass/{name}.png": with_palette() for name in "abc"}
    files |= {f"ImageSets/Segmentation/{name}.txt": text for name, text in [("train", "c\na\n"), ("val", "b\n")]}
    write(tmp_path / "VOCdevkit/VOC2012", files | {"SegmentationObject/a.png": grey([[9]])})
    catalogue = read_masks(tmp_path / root)
    stems = {split: [sample.mask.stem for sample in part] for split, part in catalogue.splits.items()}
    assert (stems, labels(catalogue)) == ({"train": ["c", "a"], "val": ["b"]}, [LABELS, LABELS])


def test_test_images_without_any_masks_are_left_out(tmp_path):
    write(tmp_path, dict.fromkeys(["train/images/a.png", "train/masks/a.png", "test/images/b.png"], grey()))
    with pytest.warns(HarnessWarning, match="has no masks"):
        assert list(read_masks(tmp_path).splits) == ["train"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"masks/0.png": grey([[0, 1]])}, r"0.png is 2×1, but its image .*0.jpg is 3×2"),
        ({"masks/0.png": with_palette().convert("RGB")}, "0.png is in colour, first at row 0, column 0"),
        ({"images/b.png": grey(), "masks/b.jpg": grey()}, "b.jpg is a JPEG"),
        ({"images/b.png": grey(), "masks/b.tif": grey([[0.5]], np.float32)}, "b.tif holds more than whole numbers"),
        ({"classes.txt": "sky\nroad\n"}, "0.png holds the value 2, first at row 0, column 2"),
        ({"classes.txt": "sky\n\nroad\n"}, "blank line for the value 1"),
        ({"classes.txt": "sky\nroad\nsky\n"}, "repeats the name 'sky'"),
        ({"masks/b.png": grey()}, "b.png has no image"),
        ({"images/b.png": grey()}, "no mask, the first being .*b.png"),
        ({"masks/0_mask.png": grey()}, "has two masks"),
        ({"labels/0.png": grey()}, "could hold the train masks"),
        ({"images/val/b.png": grey()}, "0.jpg is in none of the split folders"),
        ({"masks/0.png": "cut short"}, "mask .*0.png cannot be read"),
        ({"images/0.jpg": "cut short"}, "image .*0.jpg cannot be read"),
        ({"masks/0.png": grey([[0] * 3] * 2)}, "fewer than two classes"),
    ],
)
def test_a_fault_is_named_with_its_file(tmp_path, files, message):
    with pytest.raises(DataError, match=message):
        read_masks(write(write_masks(tmp_path, grey()), files))


def test_a_folder_of_another_layout_is_told_what_is_expected(tmp_path):
    with pytest.raises(DataError, match="images/ and masks/"):
        read_masks(write(tmp_path, {"cats/a.png": grey(), "dogs/a.png": grey()}))
