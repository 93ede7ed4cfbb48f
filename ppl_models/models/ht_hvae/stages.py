"""HT-HVAE's two stages: the latents get their meaning, then the decoder trains."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from typing import Any

from torch import nn

from ppl_models.run.job import TrainingJob, TrainingPlan
from ppl_models.text.encoders.evidence import EvidenceEncoder, TokenWeights
from ppl_models.text.encoders.start import LOUDNESS, embeddings_among
from ppl_models.text.encoders.summary import SummaryTransformer
from ppl_models.text.lexicon import WordTable
from ppl_models.text.stages import (
    is_trial,
    last_stage,
    param_groups,
    pretrained_groups,
    warn_of_unread_titles,
)
from ppl_models.train.completed import Completed, Work
from ppl_models.train.optimizer import ParamGroup
from ppl_models.train.weights import joined

_TOPIC_BATCH_SIZE = 32
_TOPIC_GROUP = ParamGroup(6e-3, weight_decay=0.2)  # or the tables would learn documents by heart
_TOPIC_EPOCHS = 10
_MOST_TOPIC_STEPS = 5000
_MOST_WITHOUT_A_HEAD = (
    1000  # the paper's networks gain little from more, and the decoder needs time
)
_TOPIC_STEPS_A_STEP = 12  # so that a trial of a few steps stays quick
_SETTLED = 0.5  # of the decoder's learning rate, for the weights that the first stage trained


def plan_two_stages(job: TrainingJob) -> TrainingPlan:
    warn_of_unread_titles(job)
    model, config, training, basis = job.model, job.config, job.split.training, job.past.before
    networks, steps = joined(model, job.guide), _topic_steps(job, basis)
    # Tables that a trial started from a few documents would lack most words.
    starts_anew = (
        basis.is_outgrown(len(training))
        and not config.freeze_model
        and (is_trial(job) or model.decoder.topics is not None)
        and bool(steps or (is_trial(job) and config.steps != 0))
    )
    if starts_anew:
        basis = replace(basis.without("topics"), started_from=len(training))
        steps = steps and _topic_steps(job, basis)
    if config.topic_steps:
        basis = basis.plus({"topics": Work(chosen=True)})

    def start(step: int) -> None:
        if starts_anew and not step:
            model.start_words([*networks.modules()], training, config.seed)

    @cache  # made when it is first needed: on resuming, that is after the weights have loaded
    def counts() -> Any:
        return model.count_decoder(training, bigrams=config.rate is None)

    pretrained = pretrained_groups(job)
    topics, parts = model.decoder.topics, [*networks.modules()]
    table = model.decoder.planning.to_output if topics is None else topics.words
    latent = {*networks.parameters()} - {*model.decoder.parameters()} | {table.weight}
    words = embeddings_among(parts) if topics is None and is_trial(job) else []

    @contextmanager
    def without_decoder() -> Iterator[None]:
        with model.scored_by(counts()), ExitStack() as stack:
            for part in parts:
                if isinstance(part, SummaryTransformer):
                    stack.enter_context(part.skipping_idle_layers())
            yield

    # Without the decoder a whole batch takes little memory, unless the encoder is pretrained.
    is_light = pretrained.keys() <= {*model.decoder.parameters()}
    first = job.stage(
        "topics",
        steps=steps,
        loader=job.loader(_TOPIC_BATCH_SIZE),
        param_groups=dict.fromkeys(latent, _TOPIC_GROUP) | dict(map(_loud, words)) | pretrained,
        # If both are cheap at first, the z_i take what z_t should hold. But in the paper's planner
        # they are the only way to the words.
        warming=[] if config.freeze_model else job.kl_names.keys() - ({"z"} if topics else set()),
        within=without_decoder,
        on_begin=start,
        config=config.model_copy(update={"micro_batch_size": None}) if is_light else config,
    )
    # With the model frozen, the guide has a fixed aim, and can move faster.
    settled = dict.fromkeys(
        () if config.freeze_model else latent, ParamGroup(_SETTLED * config.learning_rate)
    )
    groups = param_groups(job) | settled | _adapting(job) | pretrained
    second = job.stage(last_stage(job), param_groups=groups, warming=[])
    if not (steps or job.past.resuming):
        start(0)
    if not steps and config.topic_steps is None and config.steps != 0:
        job.past.note_left_out("topics", "topic_steps")
    return job.plan([first, second], basis=basis, given_may_win=not is_trial(job))


def _loud(words: nn.Embedding) -> tuple[Any, ParamGroup]:
    """Its vectors are this many times as long as a word table's, and must turn as fast."""
    times, (rate, decay) = LOUDNESS * words.embedding_dim**0.5, _TOPIC_GROUP
    return words.weight, ParamGroup(rate * times, decay / times)


def _adapting(job: TrainingJob) -> dict[nn.Parameter, ParamGroup]:
    """The posterior under the decoder is far from that under the counts, and steps are few."""
    parts = [] if job.guide is None else [*job.guide.modules()]
    if not any(isinstance(part, EvidenceEncoder) for part in parts):
        return {}
    rate, groups = job.config.new_learning_rate, {}
    if not job.config.freeze_model:
        tables = {part.weight for part in parts if isinstance(part, WordTable)}
        groups = dict.fromkeys({*job.guide.parameters()} - tables, ParamGroup(rate / 2))
    few = (w for part in parts if isinstance(part, TokenWeights) for w in part.parameters())
    return groups | dict.fromkeys(few, ParamGroup(10 * rate))


def _topic_steps(job: TrainingJob, before: Completed) -> int:
    config, documents = job.config, len(job.split.training)
    most = _MOST_TOPIC_STEPS if job.model.decoder.topics else _MOST_WITHOUT_A_HEAD
    if config.topic_steps is not None:
        return config.topic_steps
    steps = min(_TOPIC_EPOCHS * -(-documents // _TOPIC_BATCH_SIZE), most)
    if config.steps is not None:
        steps = min(steps, _TOPIC_STEPS_A_STEP * config.steps)
    # With the model frozen the stage is for the guide, of which the model has no record.
    return (
        steps
        if config.freeze_model
        else before.missing("topics", steps, config.minutes_for_each(1))
    )
