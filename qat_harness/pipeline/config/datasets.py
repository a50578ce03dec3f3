"""The kinds of data set, with the task of each and the keys that only it takes."""

from typing import Annotated, Literal

from qat_harness.settings import Settings
from qat_harness.values import Limits, Text, as_list

DatasetName = Literal[
    "fashion_small",
    "fashion_mnist",
    "mnist",
    "cifar10",
    "cifar100",
    "image_folder",
    "segmentation_folder",
    "coco",
    "text",
    "text_table",
]


class BoxKeys(Settings):
    square: bool = False  # stretches every image to `image_size`


class MaskKeys(BoxKeys):
    ignore_value: Annotated[int, Limits(ge=0)] | None = 255
    binary: bool = False  # every value but 0 is the one class


class TableKeys(Settings):
    text_columns: Annotated[tuple[Text, ...], as_list, Limits(ge=1, le=2)] | None = None
    label_column: Text | None = None
    tokenizer: Text | None = None  # None: the model's


DATASET_KEYS: dict[str, type[Settings]] = {"coco": BoxKeys, "segmentation_folder": MaskKeys, "text_table": TableKeys}
DATASET_TASKS = {"text": "causal_lm", "segmentation_folder": "segmentation", "coco": "detection"}  # else classification
