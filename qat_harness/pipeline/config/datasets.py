"""The kinds of data set, with the task of each and the keys that only it takes."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from qat_harness.settings import Settings, Text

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
    ignore_value: Annotated[int, Field(ge=0)] | None = 255
    binary: bool = False  # every value but 0 is the one class


class TableKeys(Settings):
    text_columns: Annotated[tuple[Text, ...], Field(min_length=1, max_length=2)] | None = None
    label_column: Text | None = None
    tokenizer: Text | None = None  # None: the model's

    @field_validator("text_columns", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str | int) else value


DATASET_KEYS: dict[str, type[Settings]] = {"coco": BoxKeys, "segmentation_folder": MaskKeys, "text_table": TableKeys}
DATASET_TASKS = {"text": "causal_lm", "segmentation_folder": "segmentation", "coco": "detection"}  # else classification
