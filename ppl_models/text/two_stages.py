"""The two stages of a `TextVAE`: the latents get their meaning, then the decoder trains."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

from torch import nn

from ppl_models.run.job import TrainingJob, TrainingPlan
from ppl_models.text.decoders.counts import CountDecoder
from ppl_models.text.encoders.evidence import EvidenceEncoder
from ppl_models.text.encoders.start import LOUDNESS, embeddings_among
from ppl_models.text.encoders.summary import SummaryTransformer
from ppl_models.text.layers import FewWeights
from ppl_models.text.lexicon import WordTable
from ppl_models.text.rare_words import HeldRows
from ppl_models.text.sentence_ends import start_sentence_ends
from ppl_models.text.stages import began_new, decoder_stage, may_start_from_data, pretrained_groups
from ppl_models.train.optimizer import ParamGroup
from ppl_models.train.state import Record, steps_in
from ppl_models.train.svi import SVIStage
from ppl_models.train.weights import joined

_TOPIC_BATCH_SIZE = 32
_TOPIC_GROUP = ParamGroup(6e-3, weight_decay=0.2)  # or the tables would learn documents by heart
_TOPIC_EPOCHS = 10
_MOST_TOPIC_STEPS = 5000
_MOST_WITHOUT_A_HEAD = 1000  # the paper's networks gain little from more
_TOPIC_STEPS_A_STEP = 12  # so that a trial of a few steps stays quick
_FEW_SENTENCES, _FEW_NATS, _LATEST = 1.5, 3.0, 20  # in a document; and steps to average over


def plan_two_stages(job: TrainingJob) -> TrainingPlan:
    model, config, is_new = job.model, job.config, began_new(job)
    topics, steps = model.decoder.topics, _topic_steps(job)
    table = model.decoder.planning.to_output if topics is None else topics.words
    outside = {*joined(model, job.guide).parameters()} - {*model.decoder.parameters()}
    latent = outside | {table.weight}  # the weights that the first stage trains

    # What the first stage has settled moves slowly. But with the model frozen, the guide has a
    # fixed aim, and can move faster.
    settled = ParamGroup(max(config.learning_rate / 2, config.new_learning_rate / 10))
    groups = {} if config.freeze_model else dict.fromkeys(latent, settled)
    groups |= _adapting(job) | pretrained_groups(job)

    def begin(step: int) -> None:
        if step == 0 and is_new and topics is None and config.steps != 0:
            start_sentence_ends(model, job.split.training, config.seed)

    review = partial(_single_sentences, job)
    last = decoder_stage(job, groups, warming=[], on_begin=begin, review=review)
    stages = [_topics_stage(job, steps, latent, is_new), last]
    if is_new and not steps and may_start_from_data(job):
        _start_words(job)
    return job.plan(stages, given_may_win=not is_new)


def _topics_stage(
    job: TrainingJob, steps: int, latent: set[nn.Parameter], is_new: bool
) -> SVIStage:
    """Token counts take the decoder's place."""
    model, config, has_head = job.model, job.config, job.model.decoder.topics is not None
    parts = [*joined(model, job.guide).modules()]
    readers = [part for part in parts if isinstance(part, SummaryTransformer)]

    def begin(step: int) -> None:
        if step == 0 and not config.freeze_model:
            _start_words(job)

    @cache  # made when it is first needed, which is after the words have been started
    def counts() -> CountDecoder:
        return model.count_decoder(job.split.training, bigrams=config.rate is None)

    @cache
    def rare_rows() -> HeldRows:
        tables = [part for part in parts if isinstance(part, WordTable) and has_head]
        return HeldRows(tables, model.rare_in(job.split.training))

    @contextmanager
    def without_decoder() -> Iterator[None]:
        with model.scored_by(counts()), rare_rows().without_gradient(), ExitStack() as stack:
            for reader in readers:
                stack.enter_context(reader.skipping_idle_layers())
            yield

    encoders = {
        weight: group for weight, group in pretrained_groups(job).items() if weight in latent
    }
    words = embeddings_among(parts) if is_new and not has_head else []
    # If both are cheap at first, the sentences' latents take what the document's should hold. But
    # in the paper's planner they are the only way to the words.
    of_steps = {site.family for site in job.structure.sites.values() if site.level == "step"}
    warming = (has_head and job.kl_names.keys() - of_steps) or job.kl_names.keys()
    return job.stage(
        "topics",
        steps=steps,
        loader=job.loader(_TOPIC_BATCH_SIZE),
        param_groups=dict.fromkeys(latent, _TOPIC_GROUP) | dict(map(_loud, words)) | encoders,
        warming=[] if config.freeze_model else warming,
        within=without_decoder,
        on_begin=begin,
        # Without the decoder a whole batch takes little memory, unless the encoder is pretrained.
        config=config if encoders else config.model_copy(update={"micro_batch_size": None}),
    )


def _start_words(job: TrainingJob) -> None:
    parts = [*joined(job.model, job.guide).modules()]
    job.model.start_words(parts, job.split.training, job.config.seed)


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
    few = (w for part in parts if isinstance(part, FewWeights) for w in part.parameters())
    return groups | dict.fromkeys(few, ParamGroup(10 * rate))


def _single_sentences(job: TrainingJob, history: Sequence[Record]) -> Iterator[str]:
    """A sentence's few words are not worth a latent to the ELBO, however long it trains."""
    model, steps, some = job.model, steps_in(history), job.split.training[:1024]
    if len(steps) < _LATEST or job.config.trains_guide_alone:
        return
    kl = sum(each.get(name, 0.0) for each in steps[-_LATEST:] for name in job.kl_names.values())
    if (
        sum(map(model.sentence_count, some)) < _FEW_SENTENCES * len(some)
        and kl < _FEW_NATS * _LATEST
    ):
        yield (
            f"These texts are single sentences, and their latents hold only {kl / _LATEST:z.1f} "
            f"nats each, so they will hardly steer. {type(model).__name__} is made for documents. "
            "For sentences use the model optimus (ppl.Optimus), or arae if you need no likelihood."
        )


def usual_topic_steps(documents: int) -> int:
    return min(_TOPIC_EPOCHS * -(-documents // _TOPIC_BATCH_SIZE), _MOST_TOPIC_STEPS)


def _topic_steps(job: TrainingJob) -> int:
    config, steps = job.config, usual_topic_steps(len(job.split.training))
    if config.topic_steps is not None:
        return config.topic_steps
    if job.model.decoder.topics is None:
        steps = min(steps, _MOST_WITHOUT_A_HEAD)
    return steps if config.steps is None else min(steps, _TOPIC_STEPS_A_STEP * config.steps)
