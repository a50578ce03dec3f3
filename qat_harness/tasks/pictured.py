"""Tasks whose predictions can be drawn on their images."""

from abc import abstractmethod
from typing import Any

from torch import Tensor

from qat_harness.tasks.base import Task

Drawing = dict[str, Tensor]  # of one image: a `mask`, or `boxes` with their `labels` and `scores`


class Pictured(Task):
    @abstractmethod
    def drawings(self, output: Any) -> list[Drawing]:
        """For each image."""

    @abstractmethod
    def differences(self, output: Any, other: Any) -> list[float]:
        """For each image, from 0 where two outputs predict the same, to 1."""
