"""`fit`: train a model and its guide, and keep the run in a folder as it goes."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from ppl_models import processes
from ppl_models.data.files import PathLike
from ppl_models.data.options import Lengths
from ppl_models.errors import InputError
from ppl_models.hardware import pick_device
from ppl_models.infer.mode import frozen
from ppl_models.nets.pretrained import checkpointing
from ppl_models.recipes import recipe_named
from ppl_models.runs.run import Run
from ppl_models.runs.store import StoredRun, describe, joined, write_run
from ppl_models.train.completed import Completed, Past
from ppl_models.train.kl_weights import check_rate
from ppl_models.train.logs import MetricsFile, TrainingBar, no_improvement, risen_losses
from ppl_models.train.loop import Callback, Loop
from ppl_models.train.options import BUDGETS, MAY_CHANGE_ON_RESUME, Training
from ppl_models.train.snapshots import METRICS, NEW_METRICS, claim, is_run
from ppl_models.train.trackers import require_tracker, tracking
from ppl_models.train.weights import copy_matching_parts, weights_of


def fit(
    model: Any,
    guide: Any,
    train: Any,
    *,
    valid: Any = None,
    out: str | os.PathLike[str] | None = None,
    objective: Any = None,
    start_from: nn.Module | None = None,
    callbacks: Sequence[Callback] = (),
    resume: bool = False,
    overwrite: bool = False,
    progress: bool = True,
    **settings: Any,
) -> Run:
    """Train the pair in place. It ends in evaluation mode, with its best validated weights.

    guide: an nn.Module, or None for `LM`.
    valid: if None, a small part of `train` is held out.
    out: a folder for checkpoints and the finished run. With `resume`, training goes on from it.
    objective: "elbo", "iwae", "components", or any Pyro ELBO that has `differentiable_loss`.
    start_from: another guide. Each of its parts that this one has too is copied first.
    callbacks: each is called with every new record of the history.
    settings: one budget of `steps`, `epochs` and `minutes`; docs/reference.md has the others.

    The guide is checked first, by `check_guide`. With `freeze_model=True` it alone trains.
    Ctrl-C saves and returns the run as it stands. An exception in a callback saves it too.
    Under `torchrun`, every process calls it alike.
    """
    folder = None if out is None else Path(out).expanduser()
    with claimed(folder, resume or overwrite, getattr(train, "files", ())):
        stored = run_to_resume(folder, resume, overwrite)
        if isinstance(objective, str):
            settings, objective = settings | {"objective": objective}, None
        run = Run(model, guide, settings=settings)
        if start_from is not None and not _copy_guide(start_from, guide):
            warnings.warn("The guide has no part in common with start_from.", stacklevel=2)
        train_run(run, train, valid, folder, stored, callbacks, progress, objective=objective)
    return run


def claimed(
    folder: Path | None, replace: bool, inputs: Iterable[PathLike]
) -> AbstractContextManager[None]:
    return processes.on_first(
        lambda: nullcontext() if folder is None else claim(folder, replace=replace, inputs=inputs)
    )


def _copy_guide(source: Any, target: Any) -> list[str]:
    if not isinstance(source, nn.Module) or not isinstance(target, nn.Module):
        raise InputError("start_from copies from one guide to another, and both are nn.Modules.")
    return copy_matching_parts(weights_of(source), target)


def run_to_resume(folder: Path | None, resume: bool, overwrite: bool) -> StoredRun | None:
    if not resume:
        return None
    if folder is None or overwrite:
        raise InputError("To resume, give the run's folder as out, and do not overwrite it.")
    if not is_run(folder):
        warnings.warn(f"{folder} has no checkpoint yet, so training starts anew.", stacklevel=3)
        return None
    stored = StoredRun(folder)
    if stored.index.get("position") is None:
        raise InputError(f"{folder} was written by Run.save, so it has no training to resume.")
    return stored


class Outcome(NamedTuple):
    finished: bool  # False if training was stopped early
    saved: bool  # False if there is no folder, or if the run that was in it has been kept


def train_run(
    run: Run,
    train: Any,
    valid: Any,
    folder: Path | None,
    stored: StoredRun | None,
    callbacks: Sequence[Callback] = (),
    progress: bool = True,
    reading: Mapping[str, Any] | None = None,
    objective: Any = None,
) -> Outcome:
    """Train by `run.settings`, into a folder that the caller has claimed.

    `reading` is how the command read the data, kept so that it need not be told again.
    """
    options = training_options(run.settings, stored, run.recipe.training)
    if options.track is not None:
        require_tracker(options.track, folder)
    networks = joined(run.model, run.guide)
    # In a lone process, auto keeps the accelerator that the model is on.
    stays = options.device == "auto" and run.model.device.type != "cpu" and processes.count() == 1
    networks.to(run.model.device if stays else pick_device(options.device))
    # A run of no steps starts anew.
    resuming = stored is not None and any(record["split"] == "train" for record in stored.history)
    if stored is not None:
        stored.match_tokenizer(run.model)
        reading = {**stored.settings["reading"], **(reading or {})}
        if reading.get("skip_long"):
            skipping = Lengths.parse({"skip_long": True})
            train, valid = (
                x if x is None else run.model.fitting(x, skipping) for x in (train, valid)
            )
    if stored is not None and not resuming:
        stored.load_weights(run.model, run.guide)
    before = Completed.of(run.model)
    if stored is not None and resuming:
        before = Completed.from_json(stored.index["completed_before"])
    fixed = [run.model] if options.freeze_model else []
    with frozen(*fixed):
        past = Past(before, resuming)
        course = run.recipe.course(run.model, run.guide, train, valid, options, past, objective)
    pair = describe(run.model, run.guide)
    run.settings = {
        **options.model_dump(),
        "own_objective": None if objective is None else type(objective).__name__,
        "data": course.data,
        "reading": {**(reading or {}), **course.columns},
    }
    loop = Loop(course.stages, networks, options, course.given_may_win)
    if stored is not None:
        _check_same(stored, pair, run.settings)
    if stored is not None and resuming:
        stored.load_weights(run.model, run.guide)
        stored.resume(loop)
        if loop.finished:
            warnings.warn("The run has used its budget. Give a larger one to go on.", stacklevel=3)
    run.history, run.folder = loop.history, folder
    shared = options.model_dump(exclude={"device"}) | _fixed(pair, run.settings)
    processes.require_alike(lambda: shared | {"the checkpoint's length": len(loop.history)})
    # A run that is to be overwritten stays whole until this one has shown that it works.
    protects_a_run = folder is not None and stored is None and is_run(folder)
    protects_a_run = processes.gathered(protects_a_run)[0]

    def note_completed() -> None:
        is_given = loop.best.are_chosen and loop.best.standing.best_is_given
        unchanged = is_given or options.freeze_model or not loop.has_stepped
        run.model.completed = before if unchanged else (course.basis or before).plus(loop.work)

    def write() -> None:
        if folder is not None:
            write_run(folder, run.model, run.guide, run.settings, loop.history, loop, before)
            metrics.path = metrics.path.replace(folder / METRICS)

    def save() -> None:
        nonlocal protects_a_run
        run.model.trained_on = set().union(*processes.gathered(run.model.trained_on))
        note_completed()
        if not protects_a_run or _has_worked(loop):
            processes.by_first(write)
            protects_a_run = False

    with ExitStack() as stack:
        stack.callback(networks.eval)
        stack.callback(note_completed)
        if options.gradient_checkpointing:
            stack.enter_context(checkpointing(networks))
        logs: list[Callback] = []
        if folder is not None and processes.is_first():
            stack.callback((folder / NEW_METRICS).unlink, missing_ok=True)
            metrics = MetricsFile(
                folder / (NEW_METRICS if protects_a_run else METRICS), loop.history
            )
            logs.append(metrics)
            if options.track is not None:
                logs.append(stack.enter_context(tracking(options.track, folder, loop.history)))
        bar = stack.enter_context(closing(TrainingBar(loop, progress and not loop.finished)))
        kept = f" The run that was in {folder} has been kept, and this one has not been saved."
        try:
            with frozen(*fixed):
                finished = loop.run([*logs, bar, *callbacks], save)
        except FloatingPointError as error:
            raise FloatingPointError(f"{error}{kept * protects_a_run}") from error
    if finished and protects_a_run:
        raise FloatingPointError(f"Training made the model worse. Lower the learning rates.{kept}")
    _warn_of_the_outcome(loop, kept * protects_a_run)
    return Outcome(finished, folder is not None and not protects_a_run)


def _has_worked(loop: Loop) -> bool:
    """Whether its last stage has validated well, or with no validation has ended well."""
    standing = loop.best.standing
    if standing.trained is not None:
        return not standing.went_wrong
    return loop.finished and not any(risen_losses(loop.history))


def _warn_of_the_outcome(loop: Loop, about_the_folder: str) -> None:
    messages = list(risen_losses(loop.history))
    if loop.best.are_chosen:
        messages += no_improvement(loop.best.standing)
    if not loop.finished:
        where = f"step {loop.position.steps} of the stage {loop.stage.name}"
        unchecked = "" if loop.best.are_chosen else ", with weights that have not been validated"
        messages.append(f"Training was stopped at {where}{unchecked}.{about_the_folder}")
    for message in messages:
        warnings.warn(message, stacklevel=4)
    if loop.finished and loop.options.rate is not None:
        check_rate(loop.history, loop.options.rate)


def training_options(
    given: Mapping[str, Any], stored: StoredRun | None, group: type[Training]
) -> Training:
    """What is not given is as in the run that is being resumed."""
    kept = {} if stored is None else group.pick(stored.settings).model_dump(exclude={"device"})
    if any(given.get(name) is not None for name in BUDGETS):
        kept |= dict.fromkeys(BUDGETS)
    return group.parse({**kept, **given})


def _check_same(stored: StoredRun, pair: dict[str, Any], settings: dict[str, Any]) -> None:
    before, now = _fixed(stored.index, stored.settings), _fixed(pair, settings)
    # A run of format 1 has a fingerprint of only some of its vectors.
    for name in before | {name: None for name in now if not name.startswith("the whole ")}:
        if before.get(name) != now.get(name):
            raise changed(stored, name, before.get(name), now.get(name))


def changed(stored: StoredRun, name: str, before: object, now: object) -> InputError:
    return InputError(f"Cannot resume {stored.folder}: {name} was {before}, and is now {now}.")


def _fixed(pair: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """All that a resumed run must share with its checkpoint."""
    training = recipe_named(pair["model"]["kind"]).training
    guide = pair["guide"] or {"name": None, "options": {}}
    return {
        "model": pair["model"]["kind"],
        **pair["model"]["options"],
        "guide": guide["name"],
        **guide["options"],
        **training.pick(settings).model_dump(exclude=set(MAY_CHANGE_ON_RESUME)),
        "the objective of your own": settings.get("own_objective"),
        **{f"the {name} data": value for name, value in settings["data"]["identity"].items()},
    }
