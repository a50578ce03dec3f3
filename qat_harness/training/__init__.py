"""The Lightning module, its callbacks and its tasks, for the harness and for people with their own `Trainer`."""

from qat_harness.tasks.base import Task as Task
from qat_harness.tasks.causal_lm import CausalLM as CausalLM
from qat_harness.tasks.classification import Classification as Classification
from qat_harness.tasks.detection import Detection as Detection
from qat_harness.tasks.segmentation import Segmentation as Segmentation
from qat_harness.training.callbacks import Calibrate as Calibrate
from qat_harness.training.callbacks import KeepMasks as KeepMasks
from qat_harness.training.callbacks import LogAmax as LogAmax
from qat_harness.training.callbacks import RecomputeMasks as RecomputeMasks
from qat_harness.training.late_start import QuantizeAfter as QuantizeAfter
from qat_harness.training.module import QATModule as QATModule
from qat_harness.training.oscillation import Oscillation as Oscillation
from qat_harness.training.settling import Freeze as Freeze
from qat_harness.training.settling import ReestimateBatchNorm as ReestimateBatchNorm
