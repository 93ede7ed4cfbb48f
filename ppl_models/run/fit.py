"""`fit`: train a model and its guide, and keep the run in a folder as it goes."""

import copy
import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from pathlib import Path
from typing import Any, Literal, NamedTuple

from torch import nn

from ppl_models import processes
from ppl_models.allocator import keeping_freed_memory
from ppl_models.data.config import LengthConfig
from ppl_models.data.corpus import Corpus
from ppl_models.data.files import PathLike
from ppl_models.data.items import Items
from ppl_models.errors import InputError
from ppl_models.infer.mode import frozen, trained_on
from ppl_models.run.job import TrainingJob, default_plan
from ppl_models.run.protocol import Model, PlansTraining, filtered_by_length, settings_of
from ppl_models.run.run import Run
from ppl_models.run.storage import StoredRun, describe, write_run
from ppl_models.settings import set_arguments
from ppl_models.train.best import score_of
from ppl_models.train.completed import Completed, Past
from ppl_models.train.config import BUDGETS, MAY_CHANGE_ON_RESUME, TrainConfig
from ppl_models.train.kl_weights import check_kl_target
from ppl_models.train.logs import (
    MetricsFile,
    TrainingBar,
    failed_validations,
    no_improvement,
    risen_losses,
    unused_latents,
)
from ppl_models.train.loop import Callback, CannotValidate, Loop
from ppl_models.train.parallel import as_launched
from ppl_models.train.placement import placed
from ppl_models.train.snapshots import METRICS, NEW_METRICS, claim, is_run
from ppl_models.train.stage import Stage
from ppl_models.train.svi import SVIStage
from ppl_models.train.trackers import require_tracker, tracking
from ppl_models.train.weights import copy_matching_parts, joined, weights_of, whole

NOT_SETTINGS = (
    *("model", "guide", "train", "valid", "out", "resume", "overwrite", "objective"),
    *("start_from", "callbacks", "progress", "model_settings"),
)


def fit(
    model: Model,
    guide: Any,
    train: Any,
    *,
    valid: Any = None,
    out: PathLike | None = None,
    resume: bool = False,
    overwrite: bool = False,
    steps: int | None = None,
    epochs: float | None = None,
    minutes: float | None = None,
    batch_size: int | None = None,
    micro_batch_size: int | None = None,
    learning_rate: float | None = None,
    new_learning_rate: float | None = None,
    objective: Any = None,
    particles: int | None = None,
    beta: float | None = None,
    kl_warmup: float | None = None,
    kl_cycles: int | None = None,
    rate: float | None = None,
    freeze_model: bool | None = None,
    start_from: nn.Module | None = None,
    skip_check: bool | None = None,
    valid_every: int | None = None,
    valid_size: int | None = None,
    save_every: int | None = None,
    track: Literal["tensorboard", "wandb"] | None = None,
    gradient_checkpointing: bool | None = None,
    precision: Literal["auto", "float32", "bfloat16", "float16"] | None = None,
    seed: int | None = None,
    device: str | None = None,
    callbacks: Sequence[Callback] = (),
    progress: bool = True,
    **model_settings: Any,
) -> Run:
    """Train a model and its guide in place.

    The guide is checked first, by `check_guide`. Ctrl-C saves and returns the run as it stands.
    Under `torchrun`, every process calls this alike. A setting that is None takes the model's
    default, which docs/reference/commands.md lists, or on resuming the value that the run had.

    Args:
        model: Any `Model`.
        guide: An `nn.Module`, or None if the model has no latents for one.
        train: A corpus, or any sequence of the items that the model's `collate` takes.
        valid: Data to validate on. Without it, a small part of `train` is held out.
        out: A folder for checkpoints and the finished run.
        resume: Go on from the checkpoint in `out`.
        overwrite: Replace the run in `out`, once this one has validated well.
        steps, epochs, minutes: The budget. Give one of them, or none for one epoch.
        batch_size: Documents a step, in all processes together.
        micro_batch_size: To save memory, take a batch in parts of at most this size.
        learning_rate: The peak.
        new_learning_rate: The peak for weights that are not pretrained.
        objective: "elbo", "iwae", or any Pyro ELBO that has `differentiable_loss`.
        particles: Draws for each document.
        beta: The weight on the KL, once it has risen.
        kl_warmup: The share of the first stage, or of a cycle, in which beta rises.
        kl_cycles: Above 1, beta rises this often in every stage.
        rate: Hold the KL at this many nats a document.
        freeze_model: Train the guide alone.
        start_from: Another guide. Each of its parts that this one has too is copied first.
        skip_check: Do not run `check_guide`.
        valid_every: Steps between validations.
        valid_size: The most documents to validate on.
        save_every: Steps between checkpoints.
        track: Also send the metrics to "tensorboard" or "wandb".
        gradient_checkpointing: To save memory, compute pretrained layers again for their gradient.
        precision: Of the large networks.
        seed: Of every random draw.
        device: Such as "cpu" or "cuda".
        callbacks: Each is called with every new record of the history.
        progress: Whether to show a progress bar.
        model_settings: Those of the model's own stages, such as HT-HVAE's `topic_steps`.

    Returns:
        The run. The pair is in evaluation mode, with its best validated weights.

    Examples:
        >>> ppl.fit(model, guide, corpus, steps=2).history[-1]["step"]
        2
    """
    settings = set_arguments(locals(), *NOT_SETTINGS) | model_settings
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
    if stored.index["position"] is None:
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
    config = as_launched(training_config(run.settings, stored, settings_of(run.model).training))
    if config.track is not None:
        require_tracker(config.track, folder)
    if stored is not None:
        stored.pass_on(run.model)
    with placed(joined(run.model, run.guide), config), keeping_freed_memory():
        return _train(
            run, config, train, valid, folder, stored, callbacks, progress, reading, objective
        )


def _train(
    run: Run,
    config: TrainConfig,
    train: Any,
    valid: Any,
    folder: Path | None,
    stored: StoredRun | None,
    callbacks: Sequence[Callback],
    progress: bool,
    reading: Mapping[str, Any] | None,
    objective: Any,
) -> Outcome:
    networks = joined(run.model, run.guide)
    is_frozen = getattr(config, "freeze_model", False)
    # A run of no steps starts anew.
    resuming = stored is not None and any(record["split"] == "train" for record in stored.history)
    if stored is not None:
        reading = {**stored.settings["reading"], **(reading or {})}
        if reading.get("skip_long"):
            skipping = LengthConfig.parse({"skip_long": True})
            train, valid = (
                x if x is None else filtered_by_length(run.model, x, skipping)
                for x in (train, valid)
            )
    if stored is not None and not resuming:
        stored.load_weights(run.model, run.guide)
    before = Completed.of(run.model)
    if stored is not None and resuming:
        before = stored.completed_before
    fixed = [run.model] if is_frozen else []
    past = Past(before, resuming)
    by_piece = stored is not None and stored.settings["data"].get("by_piece", False)
    with frozen(*fixed):
        job = TrainingJob(run.model, run.guide, train, valid, config, past, objective, by_piece)
        plan = (
            run.model.training_plan(job)
            if isinstance(run.model, PlansTraining)
            else default_plan(job)
        )
    given = getattr(vars(job).get("split"), "given", train)
    columns = given.origin.columns if isinstance(given, Corpus) else {}
    pair = describe(run.model, run.guide)
    run.settings = {
        **config.model_dump(),
        "own_objective": None if objective is None else type(objective).__name__,
        "data": plan.data,
        "reading": {**(reading or {}), **columns},
    }
    loop = Loop(plan.stages, networks, config, plan.given_may_win)
    if stored is not None:
        _check_same(stored, pair, run.settings, type(config))
    if stored is not None and resuming:
        stored.load_weights(run.model, run.guide)
        stored.resume(loop)
        if loop.finished:
            warnings.warn("The run has used its budget. Give a larger one to go on.", stacklevel=3)
    run.history, run.folder = loop.history, folder
    shared = config.model_dump(exclude={"device"}) | _fixed(pair, run.settings, type(config))
    processes.require_alike(lambda: shared | {"the checkpoint's length": len(loop.history)})
    # A run that is to be overwritten stays whole until this one has shown that it works.
    protects_a_run = folder is not None and stored is None and is_run(folder)
    protects_a_run, is_kept = processes.gathered((protects_a_run, folder is not None))[0]

    def note_completed() -> None:
        is_given = loop.best.are_chosen and loop.best.standing.best_is_given
        unchanged = is_given or is_frozen or not loop.has_stepped
        run.model.completed = before if unchanged else (plan.basis or before).plus(loop.work)

    def write(tensors: Any) -> None:
        if folder is not None:
            write_run(
                folder, run.model, run.guide, run.settings, loop.history, loop, before, tensors
            )
            metrics.path = metrics.path.replace(folder / METRICS)

    def save() -> None:
        nonlocal protects_a_run
        run.model.trained_on = set().union(*processes.gathered(trained_on(run.model)))
        note_completed()
        if not protects_a_run or _has_worked(loop):
            tensors = loop.tensors() if is_kept else None
            processes.by_first(lambda: write(tensors))
            protects_a_run = False

    with ExitStack() as stack:
        stack.callback(networks.eval)
        stack.callback(note_completed)
        if getattr(config, "gradient_checkpointing", False):
            _start_checkpointing(networks, stack)
        logs: list[Callback] = []
        if folder is not None and processes.is_first():
            stack.callback((folder / NEW_METRICS).unlink, missing_ok=True)
            metrics = MetricsFile(
                folder / (NEW_METRICS if protects_a_run else METRICS), loop.history
            )
            logs.append(metrics)
            if config.track is not None:
                logs.append(stack.enter_context(tracking(config.track, folder, loop.history)))
        bar = stack.enter_context(closing(TrainingBar(loop, progress and not loop.finished)))
        kept = f" The run that was in {folder} has been kept, and this one has not been saved."
        try:
            with frozen(*fixed):
                finished = loop.run([*logs, bar, *callbacks], save)
        except FloatingPointError as error:
            raise FloatingPointError(f"{error}{kept * protects_a_run}") from error
        except CannotValidate as error:
            cause = _why_not_finite(plan.stages[-1], "training" if valid is None else "validation")
            raise InputError(f"{error} {cause}{kept if protects_a_run else ''}") from None
    if finished and protects_a_run:
        raise FloatingPointError(f"Training made the model worse. Lower the learning rates.{kept}")
    _warn_of_the_outcome(loop, kept * protects_a_run)
    return Outcome(finished, folder is not None and not protects_a_run)


def _start_checkpointing(networks: nn.Module, stack: ExitStack) -> None:
    """Each submodule that can says how, by a context `checkpointed()`."""
    parts: list[Any] = [part for part in networks.modules() if hasattr(part, "checkpointed")]
    if not parts:
        raise InputError("gradient_checkpointing is for pretrained networks, and this has none.")
    for part in parts:
        stack.enter_context(part.checkpointed())


def _has_worked(loop: Loop) -> bool:
    """Whether its last stage has validated well, or with no validation has ended well."""
    standing = loop.best.standing
    if standing.went_wrong:
        return False
    if standing.trained is not None and standing.start != math.inf:  # anything would beat that
        return True
    return loop.finished and not any(risen_losses(loop.history))


def _why_not_finite(stage: Stage, data: str) -> str:
    """Validates each held-out document alone, until one fails."""
    general = "Check the validation data, and that the model's weights are finite."
    if not isinstance(stage, SVIStage):
        return general
    if not all(weight.isfinite().all() for weight in whole(weights_of(stage.networks)).values()):
        return general
    alone = copy.copy(stage)
    for group in stage.loader.valid:
        for at, row in enumerate(group.rows.tolist() if isinstance(group, Corpus | Items) else ()):
            alone.loader = stage.loader._replace(valid=[group[at : at + 1]])
            if (metrics := alone.validate()) and score_of(metrics) == math.inf:
                return (
                    f"The model has no finite score for the document in row {row:,} of the {data} "
                    "data. It may hold a value that is huge, or that the model cannot produce. "
                    "Mend it or leave it out."
                )
    return general


def _warn_of_the_outcome(loop: Loop, about_the_folder: str) -> None:
    messages = [*risen_losses(loop.history), *failed_validations(loop.history)]
    if loop.best.are_chosen:
        messages += no_improvement(loop.best.standing)
    if not getattr(loop.config, "freeze_model", False):
        messages += unused_latents(loop)
    if not loop.finished:
        where = f"step {loop.position.steps} of the stage {loop.stage.name}"
        unchecked = "" if loop.best.are_chosen else ", with weights that have not been validated"
        messages.append(f"Training was stopped at {where}{unchecked}.{about_the_folder}")
    for message in messages:
        warnings.warn(message, stacklevel=4)
    if loop.finished and (target := getattr(loop.config, "rate", None)) is not None:
        check_kl_target(loop.history, target)


def training_config(
    given: Mapping[str, Any], stored: StoredRun | None, group: type[TrainConfig]
) -> TrainConfig:
    """What is not given is as in the run that is being resumed."""
    kept = {} if stored is None else group.pick(stored.settings).model_dump(exclude={"device"})
    if any(given.get(name) is not None for name in BUDGETS):
        kept |= dict.fromkeys(BUDGETS)
    return group.parse({**kept, **given})


def _check_same(
    stored: StoredRun, pair: dict[str, Any], settings: dict[str, Any], group: type[TrainConfig]
) -> None:
    if (kind := pair["model"]["kind"]) != stored.kind:
        raise changed(stored, "model", stored.kind, kind)
    before, now = _fixed(stored.index, stored.settings, group), _fixed(pair, settings, group)
    # A run of format 1 has a fingerprint of only some of its vectors.
    for name in before | {name: None for name in now if not name.startswith("the whole ")}:
        if before.get(name) != now.get(name):
            raise changed(stored, name, before.get(name), now.get(name))


def changed(stored: StoredRun, name: str, before: object, now: object) -> InputError:
    return InputError(f"Cannot resume {stored.folder}: {name} was {before}, and is now {now}.")


def _fixed(
    pair: Mapping[str, Any], settings: Mapping[str, Any], training: type[TrainConfig]
) -> dict[str, Any]:
    """All that a resumed run must share with its checkpoint."""
    guide = pair["guide"] or {"name": None, "options": {}}
    return {
        "model": pair["model"]["kind"],
        # One that is not set is as in a run from before that option existed.
        **{name: value for name, value in pair["model"]["options"].items() if value is not None},
        "guide": guide["name"],
        **guide["options"],
        **training.pick(settings).model_dump(exclude=set(MAY_CHANGE_ON_RESUME)),
        "the objective of your own": settings.get("own_objective"),
        **{f"the {name} data": value for name, value in settings["data"]["identity"].items()},
    }
