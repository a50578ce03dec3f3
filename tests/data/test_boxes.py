import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from qat_harness.data.box_layout import read_boxes
from qat_harness.errors import DataError, HarnessWarning

pytestmark = pytest.mark.filterwarnings("error::qat_harness.errors.HarnessWarning")

BOX = [10, 5, 30, 15]  # in an image of 40×20
ROW = "1 0.5 0.5 0.5 0.5\n"
NAMES = "names: [cat, dog]\n"


def write(root, files):
    """`None` stands for an image, and a dict or list for JSON."""
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            Image.new("RGB", (40, 20)).save(path)
        elif isinstance(content, bytes):
            path.write_bytes(content)
        else:
            path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return root


def coco(file_name="a.jpg", image=None, categories=((7, "dog"), (3, "cat")), **annotation):
    return {
        "images": [{"id": 1, "file_name": file_name, "width": 40, "height": 20} | (image or {})],
        "annotations": [{"id": 9, "image_id": 1, "category_id": 7, "bbox": [10, 5, 20, 10]} | annotation],
        "categories": [{"id": number, "name": name} for number, name in categories],
    }


def assert_one_dog_each(catalogue, root, expected):
    assert set(catalogue.splits) == set(expected)
    for split, (sample,) in catalogue.splits.items():
        assert sample.path.samefile(root / expected[split])
        assert (sample.size, sample.boxes.tolist(), sample.labels.tolist()) == ((40, 20), [BOX], [1])
        assert (sample.boxes.dtype, sample.labels.dtype, sample.crowd.dtype) == (np.float32, np.int64, bool)


@pytest.mark.parametrize(
    ("file", "folder"),
    [
        ("annotations/instances_{}2017.json", "{}2017"),
        ("annotations/instances_{}2017.json", "images/{}2017"),
        ("{}/_annotations.coco.json", "{}"),
        ("{}/labels.json", "{}/data"),
        ("{}/annotations/instances_default.json", "{}/images"),
        ("{}.json", "{}/images"),
    ],
)
def test_each_coco_split_gets_its_own_images_though_their_names_are_the_same(tmp_path, file, folder):
    images = {split: f"{folder.format(split)}/a.jpg" for split in ("train", "val", "test")}
    write(tmp_path, {file.format(split): coco() for split in images} | dict.fromkeys(images.values()))
    catalogue = read_boxes(tmp_path)
    assert (catalogue.classes, catalogue.named) == (["cat", "dog"], True)
    assert_one_dog_each(catalogue, tmp_path, images)
    assert_one_dog_each(read_boxes(tmp_path / file.format("train")), tmp_path, {"train": images["train"]})


@pytest.mark.parametrize(
    ("file", "file_name", "image"),
    [
        ("annotations/instances_default.json", "a.jpg", "images/default/a.jpg"),
        ("annotations/all.json", "a.jpg", "photos/a.jpg"),
        ("result.json", "images\\a.jpg", "images/a.jpg"),
        ("result.json", "/elsewhere/upload/1/a.jpg", "images/a.jpg"),
    ],
)
def test_a_coco_file_without_a_split_name_is_train(tmp_path, file, file_name, image):
    write(tmp_path, {file: "\ufeff" + json.dumps(coco(file_name)), image: None})
    assert_one_dog_each(read_boxes(tmp_path), tmp_path, {"train": image})


def test_other_json_files_are_passed_over(tmp_path):
    others = {
        "annotations/person_keypoints_train2017.json": coco(),
        "annotations/captions_val2017.json": coco(),
        "texts.json": {"images": [], "annotations": [{"caption": "a dog"}]},
        "predictions.json": [{"image_id": 1, "bbox": [0, 0, 1, 1]}],
        "settings.json": "{not json",
    }
    write(tmp_path, others | {"annotations/instances_train2017.json": coco(), "images/a.jpg": None})
    assert_one_dog_each(read_boxes(tmp_path), tmp_path, {"train": "images/a.jpg"})


def test_categories_are_ordered_by_id_and_merged_by_name(tmp_path):
    train = coco(categories=[("10", "dog"), ("2", "cat")], category_id=10, image_id="1")
    val = coco("b.jpg", categories=[(7, "dog"), (11, "eel")])
    catalogue = read_boxes(write(tmp_path, {"train.json": train, "val.json": val, "a.jpg": None, "b.jpg": None}))
    assert catalogue.classes == ["cat", "dog", "eel"]
    assert_one_dog_each(catalogue, tmp_path, {"train": "a.jpg", "val": "b.jpg"})


def test_crowds_flat_boxes_rounding_and_empty_images_are_kept(tmp_path):
    document = coco(bbox=[-0.5, 0, 41, 0], iscrowd=1)
    document["images"].append({"id": 2, "file_name": "b.jpg"})
    first, second = read_boxes(write(tmp_path, {"x.json": document, "a.jpg": None, "b.jpg": None})).splits["train"]
    assert (first.boxes.tolist(), first.crowd.tolist()) == ([[-0.5, 0, 40.5, 0]], [True])
    assert (second.boxes.shape, second.labels.shape, second.crowd.shape) == ((0, 4), (0,), (0,))


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (coco(bbox=[10, 5, 35, 10]), r"annotations\[0\] \(id 9\): the box reaches outside"),
        (coco(bbox=[10, 5, -2, 10]), r"\(id 9\): the box has a negative"),
        (coco(bbox=[10, 5, float("nan"), 10]), r"\(id 9\): .* not a finite"),
        (coco(bbox=[10, 5]), r"\(id 9\): .* four numbers"),
        (coco(bbox=None), r"\(id 9\) has no 'bbox'"),
        (coco(category_id=4), r"\(id 9\): its category_id 4"),
        (coco(image_id=4), r"\(id 9\): its image_id 4"),
        (coco(iscrowd="yes"), r"\(id 9\): 'iscrowd'"),
        (coco(categories=[(7, "dog"), (7, "cat")]), r"categories\[1\]: the id 7 is used twice"),
        (coco(image={"width": 20, "height": 40}), "image 1: the size is given as 20×40, but .* is 40×20"),
        (coco("b.jpg"), "there is no image 'b.jpg'"),
        (coco() | {"categories": None}, "has no 'categories'"),
        (coco() | {"annotations": []}, "has no annotations"),
        (json.dumps(coco())[:30], "line 1: this is not valid JSON"),
        (json.dumps(coco()).encode("utf-16"), "is not UTF-8"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_fault_in_a_coco_file_is_named_with_its_place(tmp_path, document, message):
    with pytest.raises(DataError, match=rf"train\.json.*{message}"):
        read_boxes(write(tmp_path, {"train.json": document, "a.jpg": None}))


@pytest.mark.parametrize(
    ("folder", "labels", "others"),
    [
        ("images/{}", "labels/{}", {"set.yml": NAMES + "path: /gone\ntrain: images/train\nval: [images/val]"}),
        ("{}/images", "{}/labels", {"data.yaml": NAMES + "train: ../train/images\nval: ../val/images"}),
        ("{}/images", "{}/labels", {"data.yaml": NAMES + "train: C:\\set\\train\\images\nval: /gone/val/images"}),
        ("x/{}", "x/{}", {"data.yaml": "names: {1: dog, 0: cat}\npath: x\ntrain: train\nval: val"}),
        (
            "images/{}",
            "labels/{}",
            {
                "data.yaml": NAMES + "train: t.txt\nval: v.txt",
                "t.txt": "./images/train/a.jpg\n\n",
                "v.txt": "data/images/val/a.jpg",
            },
        ),
        ("images/{}", "labels/{}", {"classes.txt": "cat\r\ndog\r\n\r\n", "masks/train/a.png": None}),
        ("{}/images", "{}/labels", {"train/labels/classes.txt": "cat\ndog"}),
        ("obj_{}_data", "obj_{}_data", {"obj.names": "cat\ndog"}),
    ],
)
def test_yolo_layouts(tmp_path, folder, labels, others):
    images = {split: f"{folder.format(split)}/a.jpg" for split in ("train", "val")}
    write(tmp_path, others | dict.fromkeys(images.values()) | {f"{labels.format(each)}/a.txt": ROW for each in images})
    catalogue = read_boxes(tmp_path)
    assert (catalogue.classes, catalogue.named) == (["cat", "dog"], True)
    assert_one_dog_each(catalogue, tmp_path, images)


def test_yolo_without_names_has_numbered_classes_and_images_without_objects(tmp_path):
    polygon = "2 0.25 0.25 0.75 0.5 0.5 0.75"
    catalogue = read_boxes(
        write(tmp_path, {"a.jpg": None, "a.txt": polygon, "b.jpg": None, "b.txt": "", "c.png": None})
    )
    assert (catalogue.classes, catalogue.named) == (["0", "1", "2"], False)
    assert [sample.boxes.tolist() for sample in catalogue.splits["train"]] == [[BOX], [], []]


def test_class_numbers_with_gaps_become_places_and_keypoints_are_dropped(tmp_path, monkeypatch):
    description = "train: .\nkpt_shape: [1, 2]\nnames: {1: cat, 5: dog}"
    monkeypatch.chdir(write(tmp_path, {"d.yaml": description, "a.jpg": None, "a.txt": "5 .5 .5 .5 .5 .1 .1"}))
    assert_one_dog_each(read_boxes(Path("d.yaml")), tmp_path, {"train": "a.jpg"})


def test_labels_lie_beside_a_linked_images_folder(tmp_path):
    write(tmp_path, {"store/a.jpg": None, "set/labels/a.txt": ROW})
    (tmp_path / "set/images").symlink_to(tmp_path / "store")
    assert_one_dog_each(read_boxes(tmp_path / "set"), tmp_path, {"train": "store/a.jpg"})


def test_yolo_fractions_are_of_the_upright_image(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (20, 40)).save(tmp_path / "a.jpg", exif=exif)
    assert_one_dog_each(read_boxes(write(tmp_path, {"a.txt": ROW})), tmp_path, {"train": "a.jpg"})


YOLO = {"data.yaml": NAMES + "train: images/train", "images/train/a.jpg": None, "labels/train/a.txt": ROW}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("1 0.9 0.5 0.5 0.5", "outside its image"),
        ("1 0.5 0.5 -0.1 0.5", "negative"),
        ("1 0.1 0.1 nan 0.5 0.2 0.2", "not a finite"),
        ("1 20 10 20 10", "looks like pixels"),
        ("2 0.5 0.5 0.5 0.5", "no class 2"),
        ("0.5 0.5 0.5 0.5 1", "no class 0.5"),
        ("1 0.5 0.5 0.5 0.5 0.9", "has 6 values"),
        ("dog 0.5 0.5 0.5 0.5", "not numbers"),
    ],
)
def test_a_faulty_yolo_row_is_named_by_its_line(tmp_path, row, message):
    with pytest.raises(DataError, match=rf"a\.txt, line 3.*{message}"):
        read_boxes(write(tmp_path, YOLO | {"labels/train/a.txt": f"{ROW}\n{row}"}))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"images/train/b.jpg": "text"}, r"b\.jpg cannot be read as an image"),
        ({"data.yaml": "train: images/train\nval: val/images"}, "val is 'val/images', but there is no such"),
        ({"data.yaml": "train: images/train\nval: images/val", "images/val/a.jpg": None}, "None of the val images"),
        ({"data.yaml": "train: t.txt", "t.txt": "images/train/a.jpg\nb.jpg"}, r"t\.txt, line 2: there is no image"),
        ({"data.yaml": NAMES + "nc: 3"}, "'nc' is 3, but there are 2 names"),
        ({"data.yaml": "names: [mask, no]"}, "class 1 as False. Put it in quotes"),
        ({"data.yaml": "names: [cat"}, "not valid YAML"),
        ({"labels/train/a.txt": ""}, "Every label file .* is empty"),
    ],
)
def test_a_faulty_yolo_set_is_refused(tmp_path, files, message):
    with pytest.raises(DataError, match=message):
        read_boxes(write(tmp_path, YOLO | files))


COCO = {"train.json": coco(), "images/train/a.jpg": None}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (YOLO | {"labels/train/b.txt": ROW}, "no image has their name: 'b.txt'"),
        (YOLO | {"images/train/a.txt": "0 .1 .1 .1 .1"}, "two label files"),
        (YOLO | {"a.yaml": NAMES}, r"data\.yaml is read, and not 'a.yaml'"),
        (YOLO | {"data.yaml": "train: images/train\ntest: ../test/images"}, "test is left out"),
        (YOLO | {"data.yaml": NAMES, "images/more/b.jpg": None, "labels/more/b.txt": ROW}, "in no split's folder"),
        (YOLO | {"train.json": coco(category_id=3)}, "is read, and not 'train.json'"),
        (COCO | {"labels/train/a.txt": "0 .1 .1 .1 .1"}, "and no YOLO labels"),
        (COCO | {"everything.json": coco()}, "'everything.json' in .* is left out"),
        (COCO | {"test.json": coco() | {"annotations": []}}, "no annotations to score against"),
        (COCO | {"images/a.jpg": None}, "are in both"),
    ],
)
def test_what_is_left_out_is_warned_of(tmp_path, files, message):
    with pytest.warns(HarnessWarning, match=message):
        catalogue = read_boxes(write(tmp_path, files))
    assert_one_dog_each(catalogue, tmp_path, {"train": "images/train/a.jpg"})


def test_an_image_in_two_splits_is_warned_of(tmp_path):
    with pytest.warns(HarnessWarning, match=r"1 image\(s\) are in both train and val"):
        read_boxes(write(tmp_path, YOLO | {"data.yaml": "train: images/train\nval: images/train"}))


@pytest.mark.parametrize(("name", "message"), [("gone", "no file or folder"), (".", "no COCO JSON file with boxes")])
def test_a_root_without_data_is_refused(tmp_path, name, message):
    with pytest.raises(DataError, match=message):
        read_boxes(tmp_path / name)
