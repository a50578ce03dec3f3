"""Labelled ImageNet photographs, split once into calibration draws, validation and test."""

from pathlib import Path
from typing import NamedTuple

import timm
import torch
from PIL import Image
from torch import Tensor, nn

DRAWS, DRAW_SIZE, VALIDATION_SIZE = 3, 64, 200


class Split(NamedTuple):
    images: Tensor
    labels: Tensor


class Photographs(NamedTuple):
    draws: list[Tensor]
    validation: Split
    test: Split


def read(folder: Path, model: nn.Module) -> Photographs:
    """Each file's name, or its folder's, begins with its WordNet id. timm's own transform prepares it for `model`."""
    classes = {name: index for index, name in enumerate(timm.data.ImageNetInfo().label_names())}
    files = sorted(path for path in folder.rglob("*") if path.suffix.lower() in (".jpeg", ".jpg"))
    if len(files) < (needed := DRAWS * DRAW_SIZE + 2 * VALIDATION_SIZE):
        raise SystemExit(f"{folder} has {len(files)} photographs, and at least {needed} are needed.")
    order = torch.randperm(len(files), generator=torch.Generator().manual_seed(0))[:2000]
    files = [files[index] for index in order]
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    images = torch.stack([transform(Image.open(path).convert("RGB")) for path in files])
    labels = torch.tensor([classes[path.relative_to(folder).parts[0][:9]] for path in files])
    sizes = [DRAW_SIZE] * DRAWS + [VALIDATION_SIZE, len(files) - DRAWS * DRAW_SIZE - VALIDATION_SIZE]
    *draws, validation, test = map(Split, images.split(sizes), labels.split(sizes))
    return Photographs([draw.images for draw in draws], validation, test)
