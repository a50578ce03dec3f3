"""`hydra/sweeper=search`: a thin sweeper on current Optuna. Hydra loads sweepers only from this namespace."""

import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, Override
from hydra.core.plugins import Plugins
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


@dataclass
class SearchConf:
    _target_: str = f"{__name__}.Search"
    n_trials: int = 20
    n_jobs: int = 1  # trials handed to the launcher at once
    n_startup_trials: int = 6  # random ones, before TPE takes over
    seed: int = 0
    params: dict[str, str] = field(default_factory=dict)


ConfigStore.instance().store("search", SearchConf, "hydra/sweeper", provider="qat_harness")


def _suggest(trial: Any, override: Override) -> str:
    key = override.get_key_element()
    if isinstance(space := override.value(), IntervalSweep):
        whole = isinstance(space.start, int) and isinstance(space.end, int)
        value = (trial.suggest_int if whole else trial.suggest_float)(
            key, space.start, space.end, log="log" in space.tags
        )
        return f"{key}={value if whole else format(value, '.3g')}"
    if override.is_sweep_override():
        return f"{key}={trial.suggest_categorical(key, list(override.sweep_string_iterator()))}"
    return f"{key}={override.get_value_element_as_str()}"


class Search(Sweeper):
    """Maximises what the jobs return. The sampler is seeded, so a rerun asks for points that are done."""

    def __init__(self, n_trials: int, n_jobs: int, n_startup_trials: int, seed: int, params: dict[str, str]) -> None:
        if min(n_trials, n_jobs) < 1:
            raise SystemExit("Error: hydra.sweeper.n_trials and hydra.sweeper.n_jobs must be at least 1.")
        self.n_trials, self.n_jobs, self.params = n_trials, n_jobs, params
        self.sampling = {"n_startup_trials": n_startup_trials, "seed": seed, "constant_liar": n_jobs > 1}

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self.config, self.hydra_context = config, hydra_context
        self.launcher = Plugins.instance().instantiate_launcher(hydra_context, task_function, config)

    def sweep(self, arguments: list[str]) -> None:
        import optuna

        assert self.launcher is not None and self.config is not None
        given = [*(f"{key}={value}" for key, value in self.params.items()), *arguments]
        overrides = {each.get_key_element(): each for each in OverridesParser.create().parse_overrides(given)}
        Path(self.config.hydra.sweep.dir).mkdir(parents=True, exist_ok=True)
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(**self.sampling))  # type: ignore[arg-type]
        scored = []
        for first in range(0, self.n_trials, self.n_jobs):
            trials = [study.ask() for _ in range(min(self.n_jobs, self.n_trials - first))]
            points = [[_suggest(trial, override) for override in overrides.values()] for trial in trials]
            self.validate_batch_is_legal(points)
            for trial, point, job in zip(trials, points, self.launcher.launch(points, first), strict=True):
                if job.return_value is None:
                    study.tell(trial, state=optuna.trial.TrialState.FAIL)
                else:
                    study.tell(trial, job.return_value)
                    scored.append((job.return_value, [each for each in point if each.split("=")[0] in trial.params]))
        if scored:
            score, point = max(scored, key=lambda each: each[0])
            print(f"Best on validation ({abs(score):.4g}): {shlex.join(point)}")
            if description := getattr(score, "description", None):
                print(f"It was chosen on its {description}.")
