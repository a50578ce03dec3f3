"""The picture of the images on which the shipped model differs most from the float one."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch.nn.functional as F
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from torch import Tensor

from qat_harness.report.plots import literal

_MOST_BOXES, _MOST_CLASSES = 12, 16
_COLOURS = np.array([colormaps["tab20"](at) for at in (*range(0, 20, 2), *range(1, 20, 2))])  # the strong ones first


class Difference(NamedTuple):
    amount: float  # from 0 to 1
    image: Tensor  # as the model takes it
    exact: Mapping[str, Tensor]  # a `mask`, or `boxes` with `labels` and `scores`
    shipped: Mapping[str, Tensor]


def _viewable(image: Tensor) -> np.ndarray:
    """Each channel from its least to its greatest value, which undoes any normalization well enough."""
    least, greatest = image.amin((1, 2), keepdim=True), image.amax((1, 2), keepdim=True)
    return ((image - least) / (greatest - least).clamp_min(1e-9))[:3].permute(1, 2, 0).expand(-1, -1, 3).numpy()


def _name(label: int, classes: Sequence[str]) -> str:
    return literal(classes[label] if 0 <= label < len(classes) else label)


def _full_size(mask: Tensor, image: Tensor) -> np.ndarray:
    return F.interpolate(mask[None, None].float(), image.shape[1:], mode="nearest-exact")[0, 0].long().numpy()


def _draw_boxes(axes: Axes, found: Mapping[str, Tensor], classes: Sequence[str]) -> None:
    for at in found["scores"].argsort(descending=True)[:_MOST_BOXES].flip(0):
        left, top, right, bottom = found["boxes"][at].tolist()
        label = int(found["labels"][at])
        colour = _COLOURS[label % len(_COLOURS)]
        axes.add_patch(Rectangle((left, top), right - left, bottom - top, fill=False, color=colour, linewidth=1.5))
        text, box = f"{_name(label, classes)} {found['scores'][at]:.2f}", {"color": colour, "pad": 1}
        axes.text(max(left, 0), max(top, 0), text, fontsize=7, color="white", va="top", bbox=box, clip_on=True)


def _draw_masks(row: Sequence[Axes], each: Difference) -> None:
    exact, shipped = (_full_size(found["mask"], each.image) for found in (each.exact, each.shipped))
    for axes, mask in zip(row, (exact, shipped), strict=False):
        axes.imshow(_COLOURS[mask % len(_COLOURS)], alpha=0.5, interpolation="nearest")
    row[2].imshow((exact != shipped)[..., None] * np.array([1.0, 0, 0, 1]), interpolation="nearest")


def differences_figure(worst: Sequence[Difference], source: str, classes: Sequence[str]) -> Figure:
    """A column for each image. Its rows are the float model, the shipped one and, for masks, where they differ."""
    has_masks = "mask" in worst[0].exact
    titles = ["float", source, "differing pixels"][: 2 + has_masks]
    figure = Figure(figsize=(max(7, 3.2 * len(worst)), 0.8 + 2.8 * len(titles)), layout="constrained")
    grid = figure.subplots(len(titles), len(worst), squeeze=False)
    for column, each in zip(grid.T, worst, strict=True):
        for axes in column:
            axes.imshow(_viewable(each.image))
            axes.set(xticks=[], yticks=[], autoscale_on=False)
        if has_masks:
            _draw_masks(column, each)
        else:
            _draw_boxes(column[0], each.exact, classes)
            _draw_boxes(column[1], each.shipped, classes)
        title = f"{each.amount:.1%} of the pixels differ" if has_masks else f"mean box overlap {1 - each.amount:.0%}"
        column[0].set_title(title, fontsize=10)
    for axes, title in zip(grid[:, 0], titles, strict=True):
        axes.set_ylabel(title)
    if has_masks:
        masks = [found["mask"] for each in worst for found in (each.exact, each.shipped)]
        seen = sorted({int(label) for mask in masks for label in mask.unique()})
        keys = [Patch(color=_COLOURS[label % len(_COLOURS)], label=_name(label, classes)) for label in seen]
        figure.legend(handles=keys[:_MOST_CLASSES], loc="outside lower center", ncols=8, frameon=False)
    figure.suptitle("The test images on which the two differ most")
    return figure
