"""`fit`: train a model and its guide, and keep the run in a folder as it goes."""

import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pyro.optim import PyroOptim
from torch import nn

from ppl_models import processes
from ppl_models.allocator import keeping_freed_memory
from ppl_models.data.config import LengthConfig
from ppl_models.data.corpus import Corpus
from ppl_models.data.files import PathLike
from ppl_models.errors import InputError, warn
from ppl_models.infer.mode import collated, device_of, frozen
from ppl_models.protocol import Model, optional_method
from ppl_models.run import resuming
from ppl_models.run.checkpoints import Checkpoints
from ppl_models.run.config import settings_of
from ppl_models.run.documents import filtered_by_length, kept_by
from ppl_models.run.finite import why_not_finite
from ppl_models.run.job import LOOKED_AT, Choices, TrainingJob, TrainingPlan
from ppl_models.run.run import Run
from ppl_models.run.storage import StoredRun, describe
from ppl_models.seeding import seeded
from ppl_models.settings import without_none
from ppl_models.train.config import TrainConfig
from ppl_models.train.logs import TrainingBar
from ppl_models.train.loop import Callback, CannotValidate, Loop
from ppl_models.train.parallel import as_launched
from ppl_models.train.placement import placed
from ppl_models.train.review import ClosingWarnings
from ppl_models.train.snapshots import claim
from ppl_models.train.stage import Metric
from ppl_models.train.state import steps_in
from ppl_models.train.trackers import Tracker, require_tracker
from ppl_models.train.weights import copy_matching_parts, joined, weights_of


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
    patience: int | None = None,
    batch_size: int | None = None,
    micro_batch_size: int | None = None,
    learning_rate: float | None = None,
    new_learning_rate: float | None = None,
    optimizer: PyroOptim | None = None,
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
    metrics: Mapping[str, Metric] | None = None,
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
    """Train a model and its guide in place, by Pyro's `SVI`.

    The guide is checked first, by `check_guide`. Ctrl-C saves and returns the run as it stands.
    Under `torchrun`, every process calls this alike. A setting that is None takes the model's
    default, which docs/reference/commands.md lists, or on resuming the value that the run had.

    Args:
        model: Any `Model`. `from_pyro` makes one of any Pyro program.
        guide: An `nn.Module`, or None if the model has no latents for one.
        train: A corpus, or any sequence of the items that the model's `collate` takes.
        valid: Data to validate on. Without it, a small part of `train` is held out.
        out: A folder for checkpoints and the finished run.
        resume: Go on from the checkpoint in `out`.
        overwrite: Replace the run in `out`, once this one has validated well.
        steps, epochs, minutes: The budget. Give one of them, or none for one epoch.
        patience: End a stage after this many validations with no gain.
        batch_size: Documents a step, in all processes together.
        micro_batch_size: To save memory, take a batch in parts of at most this size.
        learning_rate: The peak.
        new_learning_rate: The peak for weights that are not pretrained.
        optimizer: Any of `pyro.optim`, schedulers too, in place of our AdamW with its learning
            rates, schedule and clip. Pass it again to resume.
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
        metrics: Functions of the model, the guide and a batch, which give a value for each
            document. Each one's mean joins each validation's record, under its name.
        save_every: Steps between checkpoints.
        track: Also send the metrics to "tensorboard" or "wandb".
        gradient_checkpointing: To save memory, compute pretrained layers again for their gradient.
        precision: Of the large networks.
        seed: Of every random draw.
        device: Such as "cpu" or "cuda".
        callbacks: Each is called with every new record of the history. One that is a context
            manager is also entered before training, and left after it.
        progress: Whether to show a progress bar.
        model_settings: Any others that this model takes. docs/reference/commands.md lists them.

    Returns:
        The run. The pair is in evaluation mode, with its best validated weights.

    Examples:
        >>> ppl.fit(model, guide, corpus, steps=2).history[-1]["step"]
        2
    """
    began, is_named = time.monotonic(), isinstance(objective, str)
    settings = {
        "steps": steps,
        "epochs": epochs,
        "minutes": minutes,
        "patience": patience,
        "batch_size": batch_size,
        "micro_batch_size": micro_batch_size,
        "learning_rate": learning_rate,
        "new_learning_rate": new_learning_rate,
        "particles": particles,
        "beta": beta,
        "kl_warmup": kl_warmup,
        "kl_cycles": kl_cycles,
        "rate": rate,
        "freeze_model": freeze_model,
        "skip_check": skip_check,
        "valid_every": valid_every,
        "valid_size": valid_size,
        "save_every": save_every,
        "track": track,
        "gradient_checkpointing": gradient_checkpointing,
        "precision": precision,
        "seed": seed,
        "device": device,
        "objective": objective if is_named else None,
    }
    if optimizer is not None and (learning_rate or new_learning_rate):
        raise InputError("An optimizer of your own has its own learning rates. Set them there.")
    choices = Choices(None if is_named else objective, optimizer, metrics or {})
    folder = None if out is None else Path(out).expanduser()
    with claimed(folder, resume or overwrite, getattr(train, "files", ())):
        stored = resuming.run_to_resume(folder, resume, overwrite)
        run = Run(model, guide, settings=without_none(settings) | model_settings)
        if start_from is not None:
            _copy_guide(start_from, guide)
        Training(run, folder, stored, began, choices, callbacks, progress).on(train, valid)
    return run


def claimed(
    folder: Path | None, replace: bool, inputs: Iterable[PathLike]
) -> AbstractContextManager[None]:
    return processes.on_first(
        lambda: nullcontext() if folder is None else claim(folder, replace=replace, inputs=inputs)
    )


def _copy_guide(source: object, target: object) -> None:
    if not isinstance(source, nn.Module) or not isinstance(target, nn.Module):
        raise InputError("start_from copies from one guide to another, and both are nn.Modules.")
    if not copy_matching_parts(weights_of(source), target):
        warn("The guide has no part in common with start_from.")


def _make_weights(run: Run, train: Any, seed: int) -> None:
    makers = [each for m in (run.model, run.guide) if (each := optional_method(m, "make_weights"))]
    if makers:
        device = device_of(run.model, run.guide)
        batch = collated(run.model, kept_by(run.model, train)[:LOOKED_AT], device)
        with seeded(seed, device):
            for make_weights in makers:
                make_weights(batch)


class Outcome(NamedTuple):
    finished: bool  # False if training was stopped early
    saved: bool  # False if there is no folder, or if the run that was in it has been kept


@dataclass(frozen=True)
class Training:
    """One call of `fit` or of the command. It trains `run` by its settings, into a claimed folder.

    Attributes:
        stored: The run that it goes on from, if any.
        began: When the data had been read, by `time.monotonic`.
    """

    run: Run
    folder: Path | None
    stored: StoredRun | None
    began: float
    choices: Choices = field(default_factory=Choices)
    callbacks: Sequence[Callback] = ()
    progress: bool = True

    def on(self, train: Any, valid: Any, reading: Mapping[str, Any] | None = None) -> Outcome:
        """`reading` is how the command read the data, kept so that it need not be told again."""
        run, stored = self.run, self.stored
        group = settings_of(run.model).training
        defaults = optional_method(run.model, "training_defaults")
        given = {**defaults(), **run.settings} if defaults and stored is None else run.settings
        config = as_launched(resuming.training_config(given, stored, group))
        if config.track is not None:
            require_tracker(config.track, self.folder)
        reading = {**({} if stored is None else stored.settings["reading"]), **(reading or {})}
        _make_weights(run, train, config.seed)
        if stored is not None:
            train, valid = self._reopen(stored, train, valid, reading)
        networks = joined(run.model, run.guide)
        with (
            placed(networks, config),
            keeping_freed_memory(),
            frozen(run.model) if config.trains_guide_alone else nullcontext(),
        ):
            plan = self._plan(train, valid, config, reading)
            if config.patience is not None and not plan.stages[-1].loader.valid:
                raise InputError("patience needs validation data, and this training has none.")
            loop = Loop(plan.stages, networks, config, self.began, plan.given_may_win)
            if stored is not None:
                self._resume(stored, loop)
            checkpoints = self._run(loop, "training" if valid is None else "validation")
        return self._outcome(loop, checkpoints)

    def _reopen(
        self, stored: StoredRun, train: Any, valid: Any, reading: Mapping[str, Any]
    ) -> tuple[Any, Any]:
        """Give the pair its stored weights. The data is returned as that run had it."""
        model, guide = self.run.model, self.run.guide
        stored.pass_on(model)
        before, now = map(resuming.fixed_in_pair, (stored.index, describe(model, guide)))
        resuming.require_same(stored, dict.fromkeys(now) | before, now)
        stored.load_weights(model, guide)
        lengths = LengthConfig.of(skip_long=reading.get("skip_long"))
        if lengths.skip_long:
            train = filtered_by_length(model, train, lengths)
            valid = None if valid is None else filtered_by_length(model, valid, lengths)
        return train, valid

    def _plan(
        self, train: Any, valid: Any, config: TrainConfig, reading: Mapping[str, Any]
    ) -> TrainingPlan:
        """The model's stages. The run's settings then describe this training."""
        run, stored = self.run, self.stored
        resuming_steps = stored is not None and bool(steps_in(stored.history))
        decided = dict(stored.settings["decisions"]) if stored and resuming_steps else {}
        job = TrainingJob(
            run.model, run.guide, train, valid, config, self.choices, resuming_steps, decided
        )
        plan = job.model_plan()
        given = train if plan.given is None else plan.given
        run.settings = {
            **config.model_dump(),
            **self.choices.described(),
            "data": plan.data,
            "decisions": job.decisions,
            "reading": {**reading, **(given.origin.columns if isinstance(given, Corpus) else {})},
        }
        return plan

    def _resume(self, stored: StoredRun, loop: Loop) -> None:
        group = type(loop.config)
        before, now = (resuming.fixed_in_training(e.settings, group) for e in (stored, self.run))
        resuming.require_same(stored, before, now)
        if steps_in(stored.history):  # a run of no steps starts anew
            stored.resume(loop)
            if loop.finished:
                warn("The run has used its budget. Give a larger one to go on.")

    def _run(self, loop: Loop, validated_on: str) -> Checkpoints:
        """Run the loop with its callbacks."""
        run, folder, config = self.run, self.folder, loop.config
        run.history, run.folder = loop.history, folder
        processes.require_alike(
            lambda: {
                **config.model_dump(exclude={"device"}),
                **resuming.fixed_in_pair(describe(run.model, run.guide)),
                **resuming.fixed_in_training(run.settings, type(config)),
                "the checkpoint's length": len(loop.history),
            }
        )
        checkpoints = Checkpoints(folder, run, loop, is_resumed=self.stored is not None)
        loop.callbacks = [ClosingWarnings(loop), checkpoints]
        if config.track is not None and folder is not None and processes.is_first():
            loop.callbacks.append(Tracker(config.track, folder, loop.history))
        if self.progress and not loop.finished:
            loop.callbacks.append(TrainingBar(last_stage=loop.stages[-1].name))
        loop.callbacks += self.callbacks
        with ExitStack() as stack:
            stack.callback(loop.networks.eval)
            for callback in loop.callbacks:
                if isinstance(callback, AbstractContextManager):
                    stack.enter_context(callback)
            try:
                loop.run(checkpoints.save)
            except FloatingPointError as error:
                raise FloatingPointError(checkpoints.explained(str(error))) from error
            except CannotValidate as error:
                cause = why_not_finite(loop.stages[-1], loop.networks, validated_on)
                raise InputError(checkpoints.explained(f"{error} {cause}")) from None
        return checkpoints

    def _outcome(self, loop: Loop, checkpoints: Checkpoints) -> Outcome:
        loop.stop.raise_any_error()
        if loop.finished and checkpoints.is_overwriting:
            message = "Training made the model worse. Lower the learning rates."
            raise FloatingPointError(checkpoints.explained(message))
        if not loop.finished:
            where = f"step {loop.state.step} of the stage {loop.stage.name}"
            weights = "" if loop.keeps_best else ", with weights that have not been validated"
            warn(checkpoints.explained(f"Training was stopped at {where}{weights}."))
        return Outcome(loop.finished, checkpoints.has_folder and not checkpoints.is_overwriting)
