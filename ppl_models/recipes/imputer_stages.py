"""The four steps of section 4.1, as three stages: the layer goes in as the last one begins."""

import math
import tempfile
import time
from collections.abc import Iterator
from functools import cache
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
from ppl_models.infer.elbo import ELBO
from ppl_models.infer.mode import frozen_weights
from ppl_models.recipes.recipe import Course
from ppl_models.regularize.imputer import Imputer
from ppl_models.seeding import derive_seed, seeded
from ppl_models.train.completed import Completed, Past, Work
from ppl_models.train.feed import Feed
from ppl_models.train.gmvae import KL_NAMES, gmvae_stage, start_pair, vector_feed
from ppl_models.train.objective import choose_objective
from ppl_models.train.optimiser import Pace
from ppl_models.train.options import GMVAETraining, ImputerTraining
from ppl_models.train.svi import SVIStage

_MOST_GMVAE_STEPS = 1000
_GMVAE_STEPS_A_STEP = 10  # so that a trial of a few steps stays quick
_RECORDING_SHARE = 1 / 8  # of a budget of minutes: half of what the GMVAE's stage may take


def imputer_stages(
    model: Imputer, training: Corpus, held_out: Corpus, options: ImputerTraining, past: Past
) -> Course:
    """The baseline has the same two stages of the network, with the same batches and holes."""
    size, policy, layer = options.batch_size, options.masking, model.layer
    first_steps, gmvae_steps, basis = _stage_lengths(model, len(training), options, past)

    def stage(name: str, held: list[nn.Parameter], **more: Any) -> SVIStage:
        feed = Feed(
            epoch=lambda seed: model.epoch(training, size, policy, derive_seed(seed, name)),
            valid=model.epoch(held_out, size, policy, 0) if held_out else [],
            typical_tokens=size,  # the gradient is clipped, so only its order matters
            size=lambda group: len(group[0]),
            cut=lambda group, at: (group[0][at], *group[1:]),
        )
        paces = dict.fromkeys({*model.network.parameters()} - {*held}, Pace(options.learning_rate))
        more["within"] = lambda: frozen_weights(held)
        return SVIStage(name, model, None, ELBO(), feed, {}, None, paces, options, **more)

    def switch(active: bool) -> None:
        if layer is not None:
            layer.active.fill_(active)

    def take_out(_: int) -> None:
        switch(False)
        if layer is not None:  # a GMVAE no longer fits once the weights below it have trained
            layer.model.started.fill_(False)

    first = stage("network", [], steps=first_steps, on_begin=take_out)
    if layer is None:
        return Course([first, stage("fine-tuning", [])], {}, basis=basis)

    @cache  # the folder lasts as long as the stages do
    def recorded() -> tuple[Vectors, Any]:
        """From the weights alone, so a resumed run records the same states again."""
        switch(False)
        chosen = np.random.default_rng(options.seed % 2**63).permutation(len(training))
        some = Corpus._of(training[i] for i in chosen[: options.gmvae_documents])
        folder = tempfile.TemporaryDirectory(prefix="ppl-models-")
        file = OutputFile(Path(folder.name) / "states.h5", overwrite=False)
        with writing_states(file) as append:
            groups = _within_time(model.epoch(some, size, policy, 0), options.minutes)
            model.layer_inputs(map(model.collate, groups), append)
        return Vectors.read(file.path), folder

    def start(_: int) -> None:
        if not layer.model.started:
            start_pair(layer.model, layer.guide, recorded()[0])

    def put_in(step: int) -> None:
        start(step)
        switch(True)

    own = GMVAETraining.parse(
        {
            **options.model_dump(include={"objective", "seed", "precision"}),
            "learning_rate": options.gmvae_learning_rate,
        }
    )
    feed = vector_feed(lambda: recorded()[0], own.batch_size, np.empty(0, dtype=int), None)
    elbo = choose_objective(own, None, KL_NAMES)
    second = gmvae_stage(
        layer.model, layer.guide, elbo, feed, own, steps=gmvae_steps, on_begin=start
    )
    with seeded(0, model.device), torch.no_grad():
        below = model.weights_below(model.collate(([training[0]], policy, 0)))
    stages = [first, second, stage("fine-tuning", below, on_begin=put_in)]
    is_trial = past.before.is_trial("fine-tuning", len(model.trained_on))
    return Course(stages, {}, basis=basis, given_may_win=model.has_active_layer and not is_trial)


def _within_time(groups: list[Any], minutes: float | None) -> Iterator[Any]:
    end = time.monotonic() + 60 * _RECORDING_SHARE * (minutes or math.inf)
    for group in groups:
        yield group
        if any(processes.gathered(time.monotonic() > end)):
            return


def _stage_lengths(
    model: Imputer, documents: int, options: ImputerTraining, past: Past
) -> tuple[int, int, Completed]:
    """The steps of the network and of the GMVAE, and the record that they add to."""
    last, before = options.steps, past.before
    if last is None:
        last = math.ceil((options.epochs or 1) * -(-documents // options.batch_size))
    minutes = options.minutes_for_each(1 if model.layer is None else 2)
    first, second = options.first_steps, options.gmvae_steps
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
    chosen = {"network": options.first_steps, "gmvae": options.gmvae_steps}
    return first, second, before.plus({name: Work(chosen=bool(n)) for name, n in chosen.items()})
