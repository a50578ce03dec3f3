"""Builds the data that a config names."""

from dataclasses import fields, replace
from pathlib import Path

from qat_harness.data import cifar, idx
from qat_harness.data.base import Data, ImageFormat, Preprocessing, Sampling
from qat_harness.data.documents import language_data
from qat_harness.data.image_folder import image_folder
from qat_harness.data.in_memory import image_data
from qat_harness.data.layout import layout_of
from qat_harness.models import huggingface
from qat_harness.models.preprocessing import makers_transform
from qat_harness.pipeline.config.schema import RunConfig
from qat_harness.pipeline.setup.catalogued import CATALOGUED, catalogued_data
from qat_harness.pipeline.setup.components import from_library, instantiate, pretrained_labels
from qat_harness.pipeline.setup.data_module import from_data_module
from qat_harness.pipeline.setup.head import kept_head
from qat_harness.tasks.base import Task

_IMAGENET = ImageFormat(224, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
_FORMATS = {
    "fashion_small": idx.FASHION_FORMAT,
    "fashion_mnist": idx.FASHION_FORMAT,
    "mnist": ImageFormat(None, (0.131,), (0.308,)),
    "cifar10": ImageFormat(None, (0.491, 0.482, 0.447), (0.247, 0.243, 0.262)),
    "cifar100": ImageFormat(None, (0.507, 0.487, 0.441), (0.267, 0.256, 0.276)),
    "image_folder": _IMAGENET,
}


def _preprocessing(config: RunConfig) -> Preprocessing:
    model, name, size = config.model, str(config.dataset.name), config.dataset.image_size
    if from_library(model):
        return makers_transform(str(model.source), str(model.name), size)
    wanted = _FORMATS[name]
    if model.target is None and name == "image_folder":
        wanted = replace(wanted, size=32)
    return replace(wanted, size=size or wanted.size)


def _folder_data(config: RunConfig, root: Path, sampling: Sampling) -> Data:
    folders = layout_of(root).classes
    labels = pretrained_labels(config.model) if folders and config.train.epochs == 0 else None
    head = kept_head(folders, labels) if labels else None
    if head is None:
        return image_folder(root, sampling, _preprocessing(config))
    return replace(image_folder(root, sampling, _preprocessing(config), head.outputs), num_classes=head.size)


def build_data(config: RunConfig, task: Task) -> Data:
    dataset = config.dataset
    settings = {field.name: getattr(dataset, field.name) for field in fields(Sampling)}
    given = {name: value for name, value in settings.items() if value is not None}
    if dataset.target is not None:
        offered = {key: value for key, value in dataset.plain().items() if key != "name"}
        return from_data_module(instantiate(dataset, "dataset", offered), task, dataset.train_size, dataset.test_size)
    name = str(dataset.name)
    root = Path(dataset.root or "").expanduser()
    sampling = Sampling(**given)
    if name in CATALOGUED:
        return catalogued_data(config, task, root, sampling)
    if name == "text":
        own = config.model.target is not None or config.model.source != "huggingface"
        tokenizer = None if own else huggingface.load_tokenizer(str(config.model.name))
        return language_data(root, sampling, dataset.sequence_length or 128, tokenizer, config.scratch)
    if name == "image_folder":
        return _folder_data(config, root, sampling)
    if name in cifar.SETS:
        splits = cifar.read_cifar(name, root)
        classes = cifar.SETS[name].classes
    else:
        splits = idx.read_fashion_small() if name == "fashion_small" else idx.read_mnist(name, root)
        classes = 10
    return image_data(*splits, classes, sampling, _preprocessing(config), flip=name != "mnist")
