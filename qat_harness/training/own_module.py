"""A user's LightningModule as a task: its `validation_step` says what the network is given, and scores the result."""

import inspect
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.utilities.model_helpers import is_overridden
from torch import Tensor, nn

from qat_harness.errors import ConfigError, HarnessError, HarnessWarning, error_text, suggestion
from qat_harness.nn.calling import copied, device_of, evaluating, map_tensors, named_arguments, named_tensors
from qat_harness.nn.frames import WrappedForward
from qat_harness.tasks.base import FileOutputs
from qat_harness.tasks.scoring import Predict, SelfScoring

_LOWER_IS_BETTER = re.compile(
    r"loss|err|perplexity|dist|(?<![a-z])(r?mse|mae|mape|nll|ppl|[wc]er|fid|kl|l[12])(?![a-z])"
)
_HIGHER_IS_BETTER = re.compile(r"acc|f1|iou|jaccard|au(ro)?c|prec|recall|dice|psnr|ssim|r2|bleu|top|corr|\bm?ap\b")
_RELATIVE_GAP = 0.05  # of the mean norm, within which two outputs agree


def trains_itself(model: nn.Module) -> bool:
    return isinstance(model, pl.LightningModule) and is_overridden("training_step", model)


def scores_itself(model: nn.Module) -> bool:
    return trains_itself(model) and is_overridden("validation_step", model)


class _Batches:
    """Lightning would take a list of batches for a list of loaders."""

    def __init__(self, batches: Iterable[Any]) -> None:
        self.batches = batches

    def __iter__(self) -> Iterator[Any]:
        yield from self.batches


def _validate(module: Any, batches: Iterable[Any]) -> dict[str, float]:
    """What the module logs over the batches, reduced by Lightning as in training."""
    device = device_of(module)
    trainer = pl.Trainer(
        accelerator="cpu" if device is None else device.type,
        devices=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        inference_mode=False,
        plugins=[LightningEnvironment()],
    )
    try:
        with evaluating(module):
            trainer.validate(module, _Batches(batches), verbose=False)
    except (HarnessError, _Reached):
        raise
    except Exception as error:  # the module's code can fail in any way
        raise ConfigError(f"{type(module).__name__} fails in validation: {error_text(error)}") from error
    finally:
        module.to(device).trainer = None
    return {name: float(value) for name, value in trainer.callback_metrics.items()}


class _Watched(WrappedForward):
    """Notes the name of each outermost call."""

    def __init__(self, module: nn.Module, name: str, calls: list[str], running: list[str]) -> None:
        super().__init__(module)
        self.name, self.calls, self.running = name, calls, running

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.running:
            self.calls.append(self.name)
        self.running.append(self.name)
        try:
            return self.original(*args, **kwargs)
        finally:
            self.running.pop()


class _Through(WrappedForward):
    """Makes the one network that the steps call the module's `forward`, and so what is quantized and exported."""

    def __init__(self, module: nn.Module, name: str) -> None:
        super().__init__(module)
        self.name = name

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.module.get_submodule(self.name).forward)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.get_submodule(self.name)(*args, **kwargs)


class _Served(WrappedForward):
    """Hands each call to `predict`, which may itself call the network, or give a file's flat outputs."""

    def __init__(self, module: nn.Module, predict: Predict) -> None:
        super().__init__(module)
        self.predict, self.is_busy = predict, False
        self.layout: Any = None  # of what the network returns

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.is_busy:
            return self.original(*args, **kwargs)
        self.is_busy = True
        try:
            outputs = self.predict(named_arguments(self.module, args, kwargs) if kwargs else args)
            if isinstance(outputs, FileOutputs) and self.layout is None:
                self.layout = self.original(*args, **kwargs)
        finally:
            self.is_busy = False
        if not isinstance(outputs, FileOutputs):
            return outputs
        return self._laid_out(outputs)

    def _laid_out(self, outputs: FileOutputs) -> Any:
        """An output that the file lacks is None."""
        paths = (path for path, _ in named_tensors(self.layout))

        def from_file(like: Tensor) -> Tensor | None:
            path = next(paths)
            found = outputs.named.get(path, outputs.named.get(f"output_{path}".rstrip("_")))
            return None if found is None else found.to(like.device)

        return map_tensors(from_file, self.layout)


class _Reached(Exception):
    """Ends a step at its first call of the network, and carries the inputs."""


def _stop(inputs: Any) -> Any:
    raise _Reached(inputs)


@contextmanager
def _removing(wrappers: list[WrappedForward]) -> Iterator[None]:
    try:
        yield
    finally:
        for wrapper in reversed(wrappers):
            wrapper.remove()


def _first_step(module: nn.Module, batch: Any) -> tuple[str, dict[str, float]]:
    """The name of the network that `validation_step` calls, which is empty for the module itself, and what it logs."""
    calls: list[str] = []
    running: list[str] = []
    parts = {name: each for name, each in module.named_modules() if any(p.ndim > 1 for p in each.parameters())}
    with _removing([_Watched(each, name, calls, running) for name, each in parts.items()]):
        logged = _validate(module, [batch])
    names = list(dict.fromkeys(calls))
    trained = [name for name in names if any(each.requires_grad for each in parts[name].parameters())]
    if "" in names or len(trained or names) == 1:
        return "" if "" in names else (trained or names)[0], logged
    called = f"calls {' and '.join(f'self.{name}' for name in trained or names)}" if names else "calls no network"
    raise ConfigError(
        f"{type(module).__name__}.validation_step {called}, so there is no one network to export and score. "
        "Put what is to be deployed in its `forward`, and call self(...) in the steps."
    )


def _monitored(logged: Mapping[str, float], wanted: str | None, owner: str) -> str:
    if not logged:
        raise ConfigError(f"{owner}.validation_step logs nothing. Log a metric with self.log, or set task.name.")
    if wanted is not None and wanted not in logged:
        hint = suggestion(wanted, logged)
        raise ConfigError(f"task.monitor: {owner} logs no {wanted!r}.{hint} It logs {', '.join(logged)}.")
    if wanted is not None:
        return wanted
    first, *others = [name for name in logged if "loss" not in name.lower()] or logged
    if others:
        message = f"{owner} logs {', '.join(logged)}. The run goes by {first}; +task.monitor=NAME chooses another."
        warnings.warn(message, HarnessWarning, stacklevel=2)
    return first


def _is_higher_better(name: str, mode: str | None) -> bool:
    if mode is not None:
        return mode == "max"
    words = re.sub(r"[\W_]", " ", name.lower())
    if not (_LOWER_IS_BETTER.search(words) or _HIGHER_IS_BETTER.search(words)):
        raise ConfigError(f"Is a higher {name} better? Say so with +task.mode=max, or else +task.mode=min.")
    return not _LOWER_IS_BETTER.search(words)


class LoggedMetric(SelfScoring):
    """The score is what the module logs as `monitor`. `batch` is any one of its batches."""

    def __init__(self, module: nn.Module, batch: Any, monitor: str | None, mode: str | None) -> None:
        self.network, logged = _first_step(copied(module), batch)
        self.monitor = _monitored(logged, monitor, type(module).__name__)
        self.higher_is_better = _is_higher_better(self.monitor, mode)
        self.metric = re.sub(r"^val(id(ation)?)?[\W_]|[\W_]val$", "", self.monitor) or self.monitor
        self._reader = copied(module)  # steps through batches, only as far as the network

    def adapt_to(self, model: nn.Module) -> None:
        if self.network:
            _Through(model, self.network)

    def _served(self, model: nn.Module, predict: Predict) -> Any:
        return _removing([_Served(model.get_submodule(self.network), predict)])

    def split(self, batch: Any) -> tuple[Any, Any]:
        try:
            with self._served(self._reader, _stop):
                _validate(self._reader, [batch])
        except _Reached as reached:
            return reached.args[0], batch
        raise ConfigError(f"{type(self._reader).__name__}.validation_step does not call its network on every batch.")

    def run_split(self, model: nn.Module, predict: Predict, batches: Iterable[Any]) -> float:
        with self._served(model, predict):
            return _validate(model, batches)[self.monitor]

    def agrees(self, output: Tensor, other: Tensor) -> Tensor:
        """Nothing says what the output means, so each sample's must be near the other."""
        own, others = (each.reshape(len(each) if each.ndim else 1, -1) for each in (output, other))
        return (own - others).norm(dim=1) <= _RELATIVE_GAP * others.norm(dim=1).mean()
