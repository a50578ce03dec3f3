"""Makes the shipped subset of Fashion-MNIST: the first 1,000 training and 200 test images of each class.

python scripts/make_fashion_small.py FOLDER_WITH_THE_IDX_FILES
"""

import sys
from pathlib import Path

import numpy as np

from qat_harness.data.idx import FASHION_SMALL, read_mnist


def main(root: Path) -> None:
    arrays = {}
    for split, images, each in zip(("train", "test"), read_mnist("fashion_mnist", root), (1000, 200), strict=True):
        labels = images.labels.numpy()
        chosen = np.sort(np.concatenate([np.flatnonzero(labels == label)[:each] for label in range(10)]))
        arrays[f"{split}_images"] = images.pixels.numpy()[chosen]
        arrays[f"{split}_labels"] = labels[chosen].astype(np.uint8)
    np.savez_compressed(FASHION_SMALL, allow_pickle=False, **arrays)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
