"""The data sets whose files name their classes: masks, boxes and labelled text, each matched to the model's head."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import Any

from torch import nn

from qat_harness.data.base import Data, Sampling
from qat_harness.data.box_layout import read_boxes
from qat_harness.data.catalogue import IGNORED, Catalogue, three_splits
from qat_harness.data.masks import read_masks
from qat_harness.data.sentences import sentence_data
from qat_harness.data.table import Row, read_table
from qat_harness.data.whole_images import Pixels, whole_image_data
from qat_harness.errors import ConfigError, DataError, HarnessWarning, first_few
from qat_harness.models import huggingface
from qat_harness.models.framing import framing_of
from qat_harness.models.labels import outputs_named
from qat_harness.models.libraries import huggingface_config, image_processor, is_huggingface
from qat_harness.models.one_stage import Heads, is_one_stage
from qat_harness.models.recipe import require_source
from qat_harness.pipeline.config.schema import RunConfig
from qat_harness.pipeline.setup.components import model_task, new_model, pretrained_labels
from qat_harness.pipeline.setup.head import KeptHead
from qat_harness.tasks.base import Task

_LONGEST = 512  # tokens, for a model that states no limit


def _some(names: Sequence[str]) -> str:
    return first_few(list(map(repr, names)))


def _matched(catalogue: Catalogue[Any], labels: Sequence[str]) -> dict[str, int]:
    """The model's output for each class that it names, and names only once."""
    if not catalogue.named:
        return {}
    return {name: outputs[0] for name, outputs in outputs_named(catalogue.classes, labels).items() if len(outputs) == 1}


def _kept_head(
    config: RunConfig, catalogue: Catalogue[Any], labels: Sequence[str], used: Sequence[str], by_number: bool
) -> KeptHead | None:
    """The pretrained head, if it has every class that is `used`. Else it warns, where that may be a surprise."""
    classes, trains = catalogue.classes, config.train.epochs > 0
    matched = _matched(catalogue, labels)
    if not catalogue.named and by_number and (len(classes) == len(labels) or not trains):
        matched = {name: int(name) for name in classes if 0 <= int(name) < len(labels)}
    unknown = [name for name in used if name not in matched]
    if labels and not unknown:
        return KeptHead(len(labels), [matched.get(name, IGNORED) for name in classes])
    if labels and (not trains or (matched and catalogue.named)):
        is_reused = len(classes) == len(labels)
        outcome = "the classes are taken in their order as the head's outputs" if is_reused else "the head is new"
        warnings.warn(
            f"{len(unknown)} of the data's {len(classes)} classes ({_some(unknown)}) are none of the model's "
            f"{len(labels)} ({_some(labels)}), so {outcome}. To keep the head, name the classes as the model does.",
            HarnessWarning,
            stacklevel=2,
        )
    return None


def _with_head(data: Data, head: KeptHead, classes: Sequence[str], labels: Sequence[str]) -> Data:
    own = dict(zip(head.outputs, classes, strict=True))
    names = [label.partition(", ")[0] for label in labels] or [own.get(at, "background") for at in range(head.size)]
    return replace(data, num_classes=head.size, class_names=tuple(names))


def _labels_of(config: RunConfig, task: Task, probe: Any) -> list[str]:
    """Those of the head that the run starts from."""
    if config.model.target is not None and probe is not None and is_huggingface(probe):
        known = probe.config.id2label
        return [] if known[0] == "LABEL_0" else [known[at] for at in sorted(known)]
    return pretrained_labels(config.model, model_task(config, task)) or []


def _probe(config: RunConfig, task: Task, classes: int) -> nn.Module:
    """A model like the run's, which says how it takes its images."""
    with warnings.catch_warnings(action="ignore"):  # the run's own gives them
        model = new_model(config.model, (), classes, model_task(config, task))
    return Heads(model) if is_one_stage(model) else model


def _image_data(
    config: RunConfig, catalogue: Catalogue[Any], sampling: Sampling, probe: nn.Module, outputs: Sequence[int]
) -> Data:
    size = config.dataset.image_size
    pixels = Pixels(*framing_of(probe, size), square=size if config.dataset.own_keys().square else None)
    return whole_image_data(three_splits(catalogue.splits, sampling), sampling, pixels, outputs)


def _boxes(config: RunConfig, task: Task, root: Path, sampling: Sampling) -> Data:
    catalogue = read_boxes(root)
    classes = catalogue.classes
    probe = _probe(config, task, len(classes) + 1)
    labels = _labels_of(config, task, probe)
    places = {int(label) for images in catalogue.splits.values() for image in images for label in image.labels}
    kept = _kept_head(config, catalogue, labels, [classes[place] for place in sorted(places)], by_number=False)
    first = int(isinstance(probe, Heads))  # torchvision keeps class 0 for the background
    head = kept or KeptHead(first + len(classes), list(range(first, first + len(classes))))
    return _with_head(
        _image_data(config, catalogue, sampling, probe, head.outputs), head, classes, labels if kept else ()
    )


def _masks(config: RunConfig, task: Task, root: Path, sampling: Sampling) -> Data:
    keys = config.dataset.own_keys()
    catalogue = read_masks(root, keys.ignore_value, keys.binary)
    classes = catalogue.classes
    probe = _probe(config, task, len(classes))
    labels = _labels_of(config, task, probe)
    # ADE20K's masks count from 1, and its models from 0.
    is_shifted = labels and not catalogue.named and is_huggingface(probe) and _reduces_labels(probe)
    kept = _kept_head(config, catalogue, ["", *labels] if is_shifted else labels, classes, by_number=not keys.binary)
    if kept and is_shifted:
        kept = KeptHead(len(labels), [output - 1 if output else IGNORED for output in kept.outputs])
    head = kept or KeptHead(len(classes), list(range(len(classes))))
    return _with_head(
        _image_data(config, catalogue, sampling, probe, head.outputs), head, classes, labels if kept else ()
    )


def _reduces_labels(model: nn.Module) -> bool:
    return bool(getattr(image_processor(model), "do_reduce_labels", False))


def _refuse_unknown_labels(catalogue: Catalogue[Row], known: Sequence[str], whose: str) -> None:
    for row in (row for rows in catalogue.splits.values() for row in rows):
        if (label := catalogue.classes[row.label]) not in known:
            raise DataError(f"{row.place} has the label {label!r}, which is none of {whose}.")


def _longest_text(name: str, tokenizer: Any) -> int:
    positions = getattr(huggingface_config(name), "max_position_embeddings", None) or _LONGEST
    return min(tokenizer.model_max_length, positions)


def _sentences(config: RunConfig, task: Task, root: Path, sampling: Sampling) -> Data:
    keys, model = config.dataset.own_keys(), config.model
    name = keys.tokenizer or (model.name if model.target is None else None)
    if name is None:
        raise ConfigError("Say which tokenizer the model._target_ goes with: dataset.tokenizer=NAME_OR_FOLDER.")
    catalogue = read_table(root, keys.text_columns, keys.label_column)
    classes = catalogue.classes
    labels = _labels_of(config, task, None if model.target is None else _probe(config, task, len(classes)))
    matched = _matched(catalogue, labels)
    if matched and not config.train.epochs:
        _refuse_unknown_labels(catalogue, list(matched), f"the model's ({_some(labels)})")
    kept = _kept_head(config, catalogue, labels, classes, by_number=True)
    if kept is None and "train" in catalogue.splits:
        taught = [classes[place] for place in sorted({row.label for row in catalogue.splits["train"]})]
        _refuse_unknown_labels(catalogue, taught, f"the training rows' ({_some(taught)})")
    if kept is None and len(classes) < 2:
        raise DataError(f"Every row of {root} has the label {classes[0]!r}, so there is nothing to tell apart.")
    head, tokenizer = kept or KeptHead(len(classes), list(range(len(classes)))), huggingface.padding_tokenizer(name)
    length = config.dataset.sequence_length or (
        _longest_text(name, tokenizer) if model.target is None else min(tokenizer.model_max_length, _LONGEST)
    )
    splits = three_splits(catalogue.splits, sampling, attrgetter("label"))
    data = sentence_data(splits, sampling, tokenizer, length, head.outputs)
    return _with_head(data, head, classes, labels if kept else ())


CATALOGUED: dict[str, Callable[[RunConfig, Task, Path, Sampling], Data]] = {
    "coco": _boxes,
    "segmentation_folder": _masks,
    "text_table": _sentences,
}


def catalogued_data(config: RunConfig, task: Task, root: Path, sampling: Sampling) -> Data:
    if config.model.target is None:
        require_source(str(config.model.source), str(config.model.name), model_task(config, task))
    return CATALOGUED[str(config.dataset.name)](config, task, root, sampling)
