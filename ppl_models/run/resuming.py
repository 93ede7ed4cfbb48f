"""Which run a training goes on from, and what must be as it was in that run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ppl_models.errors import InputError, warn
from ppl_models.run.storage import StoredRun
from ppl_models.train.config import BUDGETS, MAY_CHANGE_ON_RESUME, TrainConfig
from ppl_models.train.snapshots import is_run


def run_to_resume(folder: Path | None, resume: bool, overwrite: bool) -> StoredRun | None:
    if not resume:
        return None
    if folder is None or overwrite:
        raise InputError("To resume, give the run's folder as out, and do not overwrite it.")
    if not is_run(folder):
        warn(f"{folder} has no checkpoint yet, so training starts anew.")
        return None
    stored = StoredRun(folder)
    if stored.state is None:
        raise InputError(f"{folder} was written by Run.save, so it has no training to resume.")
    return stored


def training_config(
    given: Mapping[str, Any], stored: StoredRun | None, group: type[TrainConfig]
) -> TrainConfig:
    """What is not given is as in the run that is being resumed."""
    kept = {} if stored is None else group.pick(stored.settings).model_dump(exclude={"device"})
    if any(given.get(name) is not None for name in BUDGETS):
        kept |= dict.fromkeys(BUDGETS)
    return group.parse({**kept, **given})


def fixed_in_pair(pair: Mapping[str, Any]) -> dict[str, Any]:
    """What resuming cannot change of a model and its guide, from their description."""
    guide = pair["guide"] or {"name": None, "options": {}}
    return {
        "model": pair["model"].get("class") or pair["model"]["kind"],
        **pair["model"]["options"],
        "guide": guide["name"],
        **guide["options"],
    }


def fixed_in_training(settings: Mapping[str, Any], group: type[TrainConfig]) -> dict[str, Any]:
    """What resuming cannot change of a run's settings."""
    return {
        **group.pick(settings).model_dump(exclude=set(MAY_CHANGE_ON_RESUME)),
        "the objective of your own": settings.get("own_objective"),
        "the optimizer of your own": settings.get("own_optimizer"),
        **{f"the {name} data": value for name, value in settings["data"]["identity"].items()},
    }


def require_same(stored: StoredRun, before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    for name in before:
        if before[name] != now.get(name):
            raise changed(stored, name, before[name], now.get(name))


def changed(stored: StoredRun, name: str, before: object, now: object) -> InputError:
    return InputError(f"Cannot resume {stored.folder}: {name} was {before}, and is now {now}.")
