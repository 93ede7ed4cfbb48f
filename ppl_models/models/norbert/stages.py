"""The four steps of section 4.1, as three stages: the layer goes in as the last one begins."""

import math
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from ppl_models import processes
from ppl_models.data.corpus import Corpus
from ppl_models.data.files import OutputFile
from ppl_models.data.matrices import writing_states
from ppl_models.data.vectors import Vectors
from ppl_models.infer.objectives import ELBO
from ppl_models.models.gmvae.config import GMVAETrainConfig
from ppl_models.models.gmvae.layer import StochasticLayer
from ppl_models.models.gmvae.objective import components_if
from ppl_models.models.gmvae.training import start_pair, vector_loader, whole_pair
from ppl_models.models.norbert.batch import MaskedGroup
from ppl_models.models.norbert.imputer import Imputer
from ppl_models.protocol import kl_names_of
from ppl_models.run.job import TrainingJob, TrainingPlan
from ppl_models.run.objective import described_objective
from ppl_models.seeding import derive_seed, seeded
from ppl_models.train.loader import Loader
from ppl_models.train.optimizer import FusedAdamW, ParamGroup, trained_weights
from ppl_models.train.svi import SVIStage
from ppl_models.train.weights import joined

_MOST_GMVAE_STEPS = 1000
_GMVAE_STEPS_A_STEP = 10  # so that a trial of a few steps stays quick
_RECORDING_SHARE = 1 / 8  # of a budget of minutes: half of what the GMVAE's stage may take


def plan_imputer(job: TrainingJob) -> TrainingPlan:
    """The baseline has the same two stages of the network, with the same batches and masks."""
    model: Imputer = job.model
    config, training, layer = job.config, job.split.training, model.layer
    steps = config.steps
    if steps is None:
        steps = math.ceil((config.epochs or 1) * math.ceil(len(training) / config.batch_size))
    first_steps = steps if config.first_steps is None else config.first_steps
    if layer is None:
        stages = [_network_stage(job, "network", first_steps), _network_stage(job, "fine-tuning")]
        return job.plan(stages)

    @cache  # the folder lasts as long as the stages do
    def recorded() -> tuple[Vectors, object]:
        layer.active.fill_(False)
        return _recorded_states(job)

    def take_out(_: int) -> None:
        layer.active.fill_(False)

    def put_in(_: int) -> None:
        if not layer.model.started:
            start_pair(layer.model, layer.guide, recorded()[0])
        layer.active.fill_(True)

    gmvae_steps = config.gmvae_steps
    if gmvae_steps is None:
        gmvae_steps = min(_MOST_GMVAE_STEPS, _GMVAE_STEPS_A_STEP * steps)
    with seeded(0, model.device), torch.no_grad():
        below = model.weights_below(model.collate(MaskedGroup([training[0]], config.masking, 0)))
    stages = [
        _network_stage(job, "network", first_steps, on_begin=take_out),
        _gmvae_stage(job, layer, gmvae_steps, lambda: recorded()[0]),
        _network_stage(job, "fine-tuning", fixed=below, on_begin=put_in),
    ]
    return job.plan(stages, given_may_win=not job.decide("is_new", not model.has_active_layer))


def _network_stage(
    job: TrainingJob,
    name: str,
    steps: int | None = None,
    fixed: list[nn.Parameter] | None = None,
    on_begin: Callable[[int], None] | None = None,
) -> SVIStage:
    model, config, (_, training, held_out, _) = job.model, job.config, job.split
    size, policy = config.batch_size, config.masking
    loader = Loader(
        epoch=lambda seed: model.masked_epoch(
            training, size, policy, derive_seed(seed, name), model.unknown_share
        ),
        valid=model.masked_epoch(held_out, size, policy, 0) if held_out else [],
        typical_tokens=size,  # the gradient is clipped, so only its order matters
        collate=model.collate,
    )
    networks, free = joined(model, None), {*model.network.parameters()} - {*(fixed or ())}
    groups = dict.fromkeys(free, ParamGroup(config.learning_rate))
    return SVIStage(
        name=name,
        model=model,
        guide=None,
        elbo=ELBO(),
        optimizer=job.choices.optimizer or FusedAdamW(networks, groups, job.precision),
        weights=trained_weights(networks, groups),
        loader=loader,
        config=config,
        precision=job.precision,
        metrics=job.choices.metrics,
        steps=steps,
        on_begin=on_begin,
    )


def _gmvae_stage(
    job: TrainingJob, layer: StochasticLayer, steps: int, states: Callable[[], Vectors]
) -> SVIStage:
    """It has another model and other data, so the user's optimiser and metrics are not for it."""
    shared = job.config.model_dump(include={"objective", "seed", "precision"})
    config = GMVAETrainConfig.parse(shared | {"learning_rate": job.config.gmvae_learning_rate})
    networks, kl_names = joined(layer.model, layer.guide), kl_names_of(layer.model, ["w", "z"])
    groups, make = (
        whole_pair(layer.model, layer.guide, config),
        partial(components_if, config.objective),
    )

    def begin(_: int) -> None:
        stage.loader = vector_loader(layer.model, states(), None, config)
        if not layer.model.started:
            start_pair(layer.model, layer.guide, states())

    stage = SVIStage(
        name="gmvae",
        model=layer.model,
        guide=layer.guide,
        elbo=described_objective(config, kl_names, True, make),
        optimizer=FusedAdamW(networks, groups, job.precision),
        weights=trained_weights(networks, groups),
        loader=Loader(lambda _: [], [], 1, layer.model.collate),  # until the states are recorded
        config=config,
        precision=job.precision,
        kl_names=kl_names,
        steps=steps,
        on_begin=begin,
    )
    return stage


def _recorded_states(job: TrainingJob) -> tuple[Vectors, object]:
    """What the layer is given, with the folder that holds it.

    It follows from the weights alone, so a resumed run records the same states again.
    """
    model, config, training = job.model, job.config, job.split.training
    chosen = np.random.default_rng(config.seed % 2**63).permutation(len(training))
    some = Corpus._of(training[i] for i in chosen[: config.gmvae_documents])
    folder = tempfile.TemporaryDirectory(prefix="ppl-models-")
    file = OutputFile(Path(folder.name) / "states.h5", overwrite=False)
    with writing_states(file) as append:
        groups = model.masked_epoch(some, config.batch_size, config.masking, 0)
        model.layer_inputs(map(model.collate, _within_time(groups, config.minutes)), append)
    return Vectors.read(file.path), folder


def _within_time(groups: list[Any], minutes: float | None) -> Iterator[Any]:
    end = time.monotonic() + 60 * _RECORDING_SHARE * (minutes or math.inf)
    for group in groups:
        yield group
        if any(processes.gathered(time.monotonic() > end)):
            return
