"""The classes that a pretrained head knows, and which of them a folder's name stands for."""

import re
from collections.abc import Sequence

from qat_harness.models.huggingface import has_head
from qat_harness.models.libraries import huggingface_config, library, timm_config, torchvision_weights

_WORDNET_ID = re.compile(r"n\d{8}(?!\d)")
_LEAST_SHARED = 0.95  # of ImageNet's names, since each library rewords a few
# COCO's names, and Pascal VOC's, which many detectors of COCO's classes use.
_SAME_OBJECTS = (("motorcycle", "motorbike"), ("airplane", "aeroplane"), ("couch", "sofa"), ("tv", "tvmonitor"))


def _timm_labels(name: str) -> list[str]:
    data, config = library("timm").data, timm_config(name)
    subset = data.infer_imagenet_subset(config.to_dict())
    if config.label_names or subset is None:
        return list(config.label_names or [""] * config.num_classes)
    imagenet = data.ImageNetInfo(subset)
    return [f"{imagenet.label_name_to_description(each)}, {each}" for each in imagenet.label_names()]


def own_labels(source: str, name: str, task: str | None = None) -> list[str]:
    """For each output of the pretrained head, its names with commas between them. Empty if there is no head."""
    if source == "torchvision":
        labels = list(torchvision_weights(name, task).meta["categories"])
    elif source == "timm":
        labels = _timm_labels(name) if task is None else []
    else:
        config = huggingface_config(name)
        labels = [str(label) for _, label in sorted(config.id2label.items())] if has_head(config, task) else []
    return labels if task not in ("detection", "segmentation") else list(map(_with_other_name, labels))


def _with_other_name(label: str) -> str:
    others = [other for pair in _SAME_OBJECTS if _plain(label) in pair for other in pair if other != _plain(label)]
    return ", ".join([label, *others])


def _plain(name: str) -> str:
    """Drops case and punctuation, so that `French horn`, `french_horn` and `French-Horn` match."""
    return re.sub(r"[\W_]+", "", name.casefold())


def _names(label: str) -> list[str]:
    return [_plain(name) for name in label.split(",")]


def _with_wordnet_ids(labels: Sequence[str]) -> Sequence[str]:
    """torchvision and Hugging Face have only names for ImageNet's classes, and some names recur. So ids go by place."""
    if len(labels) < 1000 or any(map(_WORDNET_ID.search, labels)):
        return labels
    imagenet = library("timm", "Reading folder names as WordNet ids").data.ImageNetInfo()
    background, classes = labels[:-1000], labels[-1000:]
    pairs = list(zip(classes, imagenet.label_names(), strict=True))
    shared = sum(_names(label)[0] in _names(imagenet.label_name_to_description(each)) for label, each in pairs)
    if shared < _LEAST_SHARED * len(pairs):
        return labels
    return [*background, *(f"{label}, {each}" for label, each in pairs)]


def outputs_named(folders: Sequence[str], labels: Sequence[str]) -> dict[str, list[int]]:
    """The outputs that each folder may stand for. A leading WordNet id decides, and a first name beats a synonym."""
    matches = {folder: _WORDNET_ID.match(folder.lower()) for folder in folders}
    ids = {folder: match[0] for folder, match in matches.items() if match}
    by_first_name: dict[str, set[int]] = {}
    by_any_name: dict[str, set[int]] = {}
    for output, label in enumerate(_with_wordnet_ids(labels) if ids else labels):
        names = _names(label)
        whole = "".join(name for name in names if not _WORDNET_ID.fullmatch(name))
        by_first_name.setdefault(names[0], set()).add(output)
        for name in filter(None, (*names, whole)):
            by_any_name.setdefault(name, set()).add(output)
    by_first_name.pop("", None)
    outputs = by_any_name | by_first_name
    return {folder: sorted(outputs.get(ids.get(folder, _plain(folder)), ())) for folder in folders}
