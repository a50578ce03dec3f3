"""A segmenter made of any backbone: a light feature pyramid on top, after Kirillov et al., 2019."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

LEVELS = 4  # of a backbone's feature maps, the coarsest ones


def _conv(inputs: int, outputs: int, size: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()
    )


class PyramidSegmenter(nn.Module):
    """The backbone gives feature maps with these `channels`, the finest first. The logits have that one's size."""

    def __init__(self, backbone: nn.Module, channels: Sequence[int], num_classes: int, width: int = 64) -> None:
        super().__init__()
        self.backbone = backbone
        self.lateral = nn.ModuleList(_conv(each, width, 1) for each in channels)
        self.merge = nn.ModuleList(_conv(width, width, 3) for _ in channels[1:])
        self.classifier = nn.Conv2d(width, num_classes, 1)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        found = self.backbone(images)
        maps = getattr(found, "feature_maps", found)[-len(self.lateral) :]
        *finer, x = (lateral(each) for lateral, each in zip(self.lateral, maps, strict=True))
        for merge, each in zip(self.merge, reversed(finer), strict=True):
            x = merge(each + F.interpolate(x, each.shape[-2:], mode="nearest"))
        return {"logits": self.classifier(x)}
