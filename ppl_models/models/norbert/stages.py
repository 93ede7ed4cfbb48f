"""The four steps of section 4.1, as three stages: the layer goes in as the last one begins."""

import math
import tempfile
import time
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn

from ppl_models import processes
from ppl_models.data.corpus import Corpus
from ppl_models.data.files import OutputFile
from ppl_models.data.matrices import writing_states
from ppl_models.data.vectors import Vectors
from ppl_models.infer.mode import frozen_weights
from ppl_models.infer.objectives import ELBO
from ppl_models.models.gmvae.config import GMVAETrainConfig
from ppl_models.models.gmvae.training import start_pair, vector_loader, whole_pair
from ppl_models.models.norbert.batch import MaskedGroup
from ppl_models.models.norbert.config import ImputerTrainConfig
from ppl_models.run.job import TrainingJob, TrainingPlan, objective_for
from ppl_models.run.protocol import kl_names_of
from ppl_models.seeding import derive_seed, seeded
from ppl_models.train.completed import Completed, Past, Work
from ppl_models.train.loader import Loader
from ppl_models.train.optimizer import ParamGroup
from ppl_models.train.svi import SVIStage

if TYPE_CHECKING:
    from ppl_models.models.norbert.imputer import Imputer

_MOST_GMVAE_STEPS = 1000
_GMVAE_STEPS_A_STEP = 10  # so that a trial of a few steps stays quick
_RECORDING_SHARE = 1 / 8  # of a budget of minutes: half of what the GMVAE's stage may take


def plan_imputer(job: TrainingJob) -> TrainingPlan:
    """The baseline has the same two stages of the network, with the same batches and masks."""
    model, config, past, (_, training, held_out, _) = job.model, job.config, job.past, job.split
    size, policy, layer = config.batch_size, config.masking, model.layer
    first_steps, gmvae_steps, basis = _stage_lengths(model, len(training), config, past)

    def stage(name: str, held: list[nn.Parameter], **more: Any) -> SVIStage:
        loader = Loader(
            epoch=lambda seed: model.masked_epoch(
                training, size, policy, derive_seed(seed, name), model.unknown_share
            ),
            valid=model.masked_epoch(held_out, size, policy, 0) if held_out else [],
            typical_tokens=size,  # the gradient is clipped, so only its order matters
            collate=model.collate,
        )
        groups = dict.fromkeys(
            {*model.network.parameters()} - {*held}, ParamGroup(config.learning_rate)
        )
        more["within"] = lambda: frozen_weights(held)
        return SVIStage(name, model, None, ELBO(), loader, groups, config, **more)

    def switch(active: bool) -> None:
        if layer is not None:
            layer.active.fill_(active)

    def take_out(_: int) -> None:
        switch(False)
        if layer is not None:  # a GMVAE no longer fits once the weights below it have trained
            layer.model.started.fill_(False)

    first = stage("network", [], steps=first_steps, on_begin=take_out)
    if layer is None:
        return job.plan([first, stage("fine-tuning", [])], basis=basis)

    @cache  # the folder lasts as long as the stages do
    def recorded() -> tuple[Vectors, Any]:
        """From the weights alone, so a resumed run records the same states again."""
        switch(False)
        chosen = np.random.default_rng(config.seed % 2**63).permutation(len(training))
        some = Corpus._of(training[i] for i in chosen[: config.gmvae_documents])
        folder = tempfile.TemporaryDirectory(prefix="ppl-models-")
        file = OutputFile(Path(folder.name) / "states.h5", overwrite=False)
        with writing_states(file) as append:
            groups = _within_time(model.masked_epoch(some, size, policy, 0), config.minutes)
            model.layer_inputs(map(model.collate, groups), append)
        return Vectors.read(file.path), folder

    def start(_: int) -> None:
        if not layer.model.started:
            start_pair(layer.model, layer.guide, recorded()[0])

    def put_in(step: int) -> None:
        start(step)
        switch(True)

    own = GMVAETrainConfig.parse(
        {
            **config.model_dump(include={"objective", "seed", "precision"}),
            "learning_rate": config.gmvae_learning_rate,
        }
    )
    pair, kl_names = (layer.model, layer.guide), kl_names_of(layer.model, ["w", "z"])
    second = SVIStage(
        "gmvae",
        *pair,
        objective_for(
            layer.model, own, kl_names, 4 if own.objective == "iwae" else 1, at_once=True
        ),
        vector_loader(layer.model, lambda: recorded()[0], own.batch_size, np.empty(0, int), None),
        whole_pair(*pair, own),
        own,
        kl_names,
        steps=gmvae_steps,
        on_begin=start,
    )
    with seeded(0, model.device), torch.no_grad():
        below = model.weights_below(model.collate(MaskedGroup([training[0]], policy, 0)))
    stages = [first, second, stage("fine-tuning", below, on_begin=put_in)]
    is_trial = past.before.is_trial("fine-tuning")
    return job.plan(stages, basis=basis, given_may_win=model.has_active_layer and not is_trial)


def _within_time(groups: list[Any], minutes: float | None) -> Iterator[Any]:
    end = time.monotonic() + 60 * _RECORDING_SHARE * (minutes or math.inf)
    for group in groups:
        yield group
        if any(processes.gathered(time.monotonic() > end)):
            return


def _stage_lengths(
    model: "Imputer", documents: int, config: ImputerTrainConfig, past: Past
) -> tuple[int, int, Completed]:
    """The steps of the network and of the GMVAE, and the record that they add to."""
    last, before = config.steps, past.before
    if last is None:
        last = math.ceil((config.epochs or 1) * -(-documents // config.batch_size))
    minutes = config.minutes_for_each(1 if model.layer is None else 2)
    first, second = config.first_steps, config.gmvae_steps
    if first is None:
        # A network that has been through all the stages has learned in the last one too.
        tuned = before["fine-tuning"].steps
        enough = tuned > 0 and before["network"].steps + tuned >= last
        if not (first := before.missing("network", last, minutes, enough)) and last:
            past.note_left_out("network", "first_steps")
    if first:
        before = before.without("gmvae")
    if second is None:
        second = before.missing(
            "gmvae", min(_MOST_GMVAE_STEPS, _GMVAE_STEPS_A_STEP * last), minutes
        )
        if not second and last and model.layer is not None:
            past.note_left_out("gmvae", "gmvae_steps")
    chosen = {"network": config.first_steps, "gmvae": config.gmvae_steps}
    return first, second, before.plus({name: Work(chosen=bool(n)) for name, n in chosen.items()})
