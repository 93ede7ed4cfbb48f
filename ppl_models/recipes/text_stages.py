"""A text model's stages: the latents get their meaning cheaply, and then the decoder trains."""

from collections.abc import Collection
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import nn

from ppl_models.data.corpus import Corpus
from ppl_models.data.document import Document
from ppl_models.errors import InputError
from ppl_models.models.text_model import TextModel
from ppl_models.nets.counts import CountDecoder
from ppl_models.nets.lexicon import WordTable, start_tables
from ppl_models.nets.pretrained import Pretrained
from ppl_models.recipes.pair import objective_for
from ppl_models.recipes.recipe import Course
from ppl_models.seeding import seeded
from ppl_models.train.completed import Completed, Past, Work
from ppl_models.train.feed import Feed
from ppl_models.train.kl_weights import kl_weights_for
from ppl_models.train.optimiser import Pace
from ppl_models.train.options import Training
from ppl_models.train.svi import SVIStage

_TOPIC_BATCH_SIZE = 32
_TOPIC_PACE = Pace(6e-3, weight_decay=0.2)  # or the tables would learn documents by heart
_TOPIC_EPOCHS = 10
_MOST_TOPIC_STEPS = 5000
_TOPIC_STEPS_A_STEP = 12  # so that a trial of a few steps stays quick
_SETTLED = 0.5  # of the pretrained weights' learning rate, for those that the first stage trained


def text_stages(
    model: TextModel,
    guide: Any,
    training: Corpus,
    held_out: Corpus,
    kl_names: dict[str, str],
    options: Training,
    past: Past,
    objective: Any,
) -> Course:
    networks = nn.ModuleList([model] if guide is None else [model, guide])
    topics = getattr(model.decoder, "topics", None)
    if options.topic_steps and topics is None:
        raise InputError("This model has no topic head, so it takes no topic_steps.")
    elbo = objective_for(model, guide, training, kl_names, options, objective)
    # One for both stages, so that the second goes on from the first.
    control = None if options.rate is None else kl_weights_for(options, kl_names, warming=())

    def stage(name: str, size: int, warming: Collection[str], paces: Any, **more: Any) -> SVIStage:
        feed = text_feed(model, training, held_out, size)
        # Without the decoder a whole batch takes little memory, unless the encoder is pretrained.
        is_light = name == "topics" and not any(isinstance(m, Pretrained) for m in guide.modules())
        own = options.model_copy(update={"micro_batch_size": None}) if is_light else options
        weights = control or kl_weights_for(options, kl_names, warming)
        weights = weights if objective is None else None
        return SVIStage(name, model, guide, elbo, feed, kl_names, weights, paces, own, **more)

    pretrained = _pretrained_paces(networks, model.decoder, options)
    new = dict.fromkeys(networks.parameters(), Pace(options.rate_of_new_weights()))
    # Warming up keeps a decoder from giving up on its latents. A frozen one cannot.
    warming = [] if options.freeze_model else list(kl_names)
    last = "guide" if options.freeze_model else "decoder"
    is_trial = past.before.is_trial(last, len(model.trained_on)) and not options.freeze_model
    steps = 0 if topics is None else _topic_steps(len(training), options, past.before)
    # Tables that a trial started from a few documents would lack most words.
    starts_anew = (
        past.before.is_outgrown(len(training))
        and not options.freeze_model
        and bool(steps or (is_trial and options.steps != 0))
    )
    basis = past.before
    if starts_anew:
        basis = replace(basis.without("topics"), started_from=len(training))
        steps = steps and _topic_steps(len(training), options, basis)
    if options.topic_steps:
        basis = basis.plus({"topics": Work(chosen=True)})

    def start(step: int) -> None:
        if starts_anew and not step and any(isinstance(m, WordTable) for m in networks.modules()):
            with seeded(options.seed, torch.device("cpu")):
                start_tables(networks, (_words(model, each) for each in training), len(training))

    if not (steps or past.resuming):
        start(0)
    if topics is None:
        return Course([stage(last, options.batch_size, warming, new | pretrained)], {}, basis=basis)
    if not steps and options.topic_steps is None and options.steps != 0:
        past.note_left_out("topics", "topic_steps")

    @cache  # made when it is first needed: on resuming, that is after the weights have loaded
    def counts() -> CountDecoder:
        rows = map(model.marked, training)
        return CountDecoder(
            topics.words, rows, model.decoder.tokenizer.end, context=control is None
        )

    latent = {*networks.parameters()} - {*model.decoder.parameters()} | {topics.words.weight}
    first = dict.fromkeys(latent, _TOPIC_PACE) | pretrained
    # With the model frozen, the guide has a fixed aim, and can move faster.
    settled = () if options.freeze_model else latent
    second = new | dict.fromkeys(settled, Pace(_SETTLED * options.learning_rate)) | pretrained
    stages = [
        stage(
            "topics",
            _TOPIC_BATCH_SIZE,
            warming[:1],  # z_t alone: if both are cheap at first, the z_i take what z_t should hold
            first,
            steps=steps,
            on_begin=start,
            within=lambda: model.scored_by(counts()),
        ),
        stage(last, options.batch_size, [], second),
    ]
    return Course(stages, {}, basis=basis, given_may_win=not is_trial)


def _pretrained_paces(
    networks: nn.Module, decoder: nn.Module, options: Training
) -> dict[nn.Parameter, Pace]:
    """At a decoder's rate, BERT ends with one output for every text."""
    parts = [part for part in networks.modules() if isinstance(part, Pretrained)]
    encoders = {*parts} - {*decoder.modules()}
    if options.changed("encoder_learning_rate") and not encoders:
        raise InputError("There is no pretrained encoder, so nothing takes encoder_learning_rate.")
    return {
        parameter: Pace(
            options.encoder_learning_rate if part in encoders else options.learning_rate
        )
        for part in parts
        for parameter in part.parameters()
    }


def _words(model: TextModel, document: Document) -> np.ndarray:
    encoding = model.decoder.tokenizer.encoding(document)
    return np.append(encoding.title, encoding.tokens) if model.conditional else encoding.tokens


def _topic_steps(documents: int, options: Training, before: Completed) -> int:
    if options.topic_steps is not None:
        return options.topic_steps
    steps = min(_TOPIC_EPOCHS * -(-documents // _TOPIC_BATCH_SIZE), _MOST_TOPIC_STEPS)
    if options.steps is not None:
        steps = min(steps, _TOPIC_STEPS_A_STEP * options.steps)
    # With the model frozen the stage is for the guide, of which the model has no record.
    return (
        steps
        if options.freeze_model
        else before.missing("topics", steps, options.minutes_for_each(1))
    )


def text_feed(model: TextModel, training: Corpus, held_out: Corpus, size: int) -> Feed:
    tokens = int((model.decoder.tokenizer.token_counts(training) + 1).sum())
    return Feed(
        epoch=lambda seed: model.epoch(training, size, seed),
        valid=model.epoch(held_out, size, 0) if held_out else [],
        typical_tokens=size * tokens / len(training),
    )
