"""The Plan: plain data that says where every quantizer goes, and what stays float and why.

A *slot* is the module path of one use of a quantizer, such as `layer1.conv1.input_quantizer`. Slots that must have
the same scale belong to one quantizer.
"""

from typing import Literal

from qat_harness.settings import Settings
from qat_harness.spec import QuantSpec, Rule, TargetName

VERSION = 4  # of the files that hold a Plan
MASK = "__{}_mma_mask"  # a bool buffer beside a pruned weight, true where that is kept
SITE_HOLDER = "site_quantizers"  # the child module that holds the quantizers of functional operations

Treatment = Literal["quantized", "fused", "passes scale", "float"]


class Layout(Settings):
    """Where a weight stores its output and input channels."""

    output_axis: int = 0
    input_axis: int = 1
    groups: int = 1


class Equalizer(Settings):
    """A quantizer's part in a group of them that stretch the same channels by the same factors."""

    group: int
    shape: tuple[int, ...]  # of its factors: `(channels, 1, ...)`, or for a weight, to broadcast against it
    cost: float = 0.0  # elements that the group multiplies at run time, as a share of all that the model quantizes


class QuantizerPlan(Settings):
    slots: tuple[str, ...]
    spec: QuantSpec
    shape: tuple[int, ...] = ()  # of its amax
    layout: Layout | None = None  # weights only
    channel_axis: int = -1  # activations only: the dimension that blocks run along
    chosen: tuple[str, ...] = ()  # the keys of `spec` that the config left unset
    needed_by: tuple[str, ...] = ()  # for each slot, the layer or operation that it is there for
    flat_below: float | None = None  # what reads the tensor gives the same result for any value below this
    flat_above: float | None = None
    is_last: bool = False  # no layer comes after it
    equalizer: Equalizer | None = None
    paired: bool = False  # weights only: neighbouring codes obey the bound of `numerics/pairs.py`

    @property
    def users(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.needed_by))


class LayerPlan(Settings):
    name: str
    # subclass: becomes a Quant class. intercept: keeps its class, and sites reach its torch function.
    # wrap: keeps its class, and its forward is given a quantized input and weights.
    method: Literal["subclass", "intercept", "wrap"]
    batch_norm: str | None = None  # folds into this layer on export
    integer_bias: bool = False  # the target's kernel adds the bias in int32
    derived_weight: bool = False  # its forward reworks the weight before the quantizer sees it
    weight_is_read: bool = False  # other code uses its weight too, so conversion must leave that in place
    chose_smoothing: bool = False  # the config left `activation.smooth` unset, and it became `auto`
    feeds: str | None = None  # the slot that alone takes its result, after at most a ReLU


class Site(Settings):
    """The `index`th call of `op` in the forward of the module `owner`."""

    owner: str
    op: str
    index: int
    train_index: int | None  # the same call in train mode; None if it is not made then
    layer: str | None = None  # the call computes this layer
    inputs: tuple[str | None, ...] = ()  # a slot for each tensor operand
    output: str | None = None
    is_relu: bool = False  # nothing reads the call's float result, so the output quantizer's clamp stands in for it
    feeds: str | None = None  # for a ReLU with no output quantizer: a layer's slot that will round its result
    made_by: tuple[str, str] | None = None  # the name and class of a module, such as an `nn.ReLU`, that makes the call
    sources: tuple[str, ...] | None = None  # see `transform/provenance.py`

    @property
    def name(self) -> str:
        return join(self.owner, f"{self.op}_{self.index}")

    @property
    def only_speeds_training(self) -> bool:
        return self.feeds is not None


class Absorber(Settings):
    """Parameters whose first axis scales the input channels of some layers, and reaches nothing else."""

    parameters: tuple[str, ...]
    readers: tuple[str, ...]
    run: int  # the layers read so many channels in a row,
    repeats: int = 1  # and each run so many times, as grouped attention's heads do


class Note(Settings):
    """What became of one operation or float layer."""

    name: str
    kind: Literal["operation", "layer"] = "operation"
    op: str
    treatment: Treatment
    reason: str = ""


class Plan(Settings):
    target: TargetName
    portable: bool = False
    rules: tuple[Rule, ...] = ()  # those that it was made with
    layers: tuple[LayerPlan, ...] = ()
    quantizers: tuple[QuantizerPlan, ...] = ()
    sites: tuple[Site, ...] = ()
    absorbers: tuple[Absorber, ...] = ()
    notes: tuple[Note, ...] = ()
    has_one_path: bool = False  # its calls depend on the inputs' shapes at most, and not on their values
    example: str | None = None  # the `outline` of the inputs that it was made with


class MaskPlan(Settings):
    """One weight that pruning looked at."""

    layer: str
    weight: str
    pattern: str
    skipped: str | None = None  # the reason
    restorable: bool = False
    permutation: str = ""  # what became of its input channels, if permuting was asked for


def join(*names: str) -> str:
    """A module path; the root's name is empty."""
    return ".".join(name for name in names if name)


def display_name(slot: str) -> str:
    """A slot as people read it: an operation's quantizer goes by the operation, not by the module that hosts it."""
    return slot.rpartition(f"{SITE_HOLDER}.")[2].replace("/", ".")
