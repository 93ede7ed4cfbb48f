"""What the training of every model of text has: learning rates by part, and word tables."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import nn

from ppl_models.data.corpus import Corpus
from ppl_models.data.document import Document
from ppl_models.errors import InputError
from ppl_models.run.job import TrainingJob, TrainingPlan
from ppl_models.seeding import seeded
from ppl_models.text.lexicon import Lexicon, WordTable, make_lexicon
from ppl_models.text.pretrained import Pretrained
from ppl_models.train.completed import Completed
from ppl_models.train.loader import Loader
from ppl_models.train.optimizer import ParamGroup
from ppl_models.train.weights import joined

if TYPE_CHECKING:
    from ppl_models.text.model import TextModel


def plan_one_stage(
    job: TrainingJob,
    *,
    loader: Loader | None = None,
    groups: Mapping[nn.Parameter, ParamGroup] | None = None,
) -> TrainingPlan:
    """`groups` replace the usual ones of their weights."""
    warn_of_unread_titles(job)
    # Warming up keeps a decoder from giving up on its latents. A frozen one cannot.
    warming: list[str] | None = [] if job.config.freeze_model else None
    groups = {**param_groups(job), **(groups or {})}
    stage = job.stage(last_stage(job), loader=loader, param_groups=groups, warming=warming)
    parts = joined(job.model, job.guide).modules()
    basis = started(job, lambda texts: start_word_tables(job.model, parts, texts, job.config.seed))
    return job.plan([stage], basis=basis)


def started(job: TrainingJob, start: Callable[[Corpus], None], stage: str = "decoder") -> Completed:
    """Call `start` with the training texts if the model is new, and give the record of that."""
    training, basis = job.split.training, job.past.before
    will_train = job.config.steps != 0 or getattr(job.config, "topic_steps", None)
    if not (will_train and is_trial(job, stage) and basis.is_outgrown(len(training))):
        return basis
    if not job.past.resuming:
        with seeded(job.config.seed, job.model.device):
            start(training)
    return replace(basis, started_from=len(training))


def last_stage(job: TrainingJob) -> str:
    return "guide" if job.config.freeze_model else "decoder"


def is_trial(job: TrainingJob, stage: str = "decoder") -> bool:
    """Whether the model is going to train, and its last stage has at most been tried out."""
    is_frozen = getattr(job.config, "freeze_model", False)
    return not is_frozen and job.past.before.is_trial(stage)


def warn_of_unread_titles(job: TrainingJob) -> None:
    if job.split.given.has_titles and not job.model.conditional:
        can = "conditional" in job.model.options
        cause = "it was not built with conditional=True" if can else f"{job.model.kind} takes none"
        warnings.warn(f"The model ignores the titles: {cause}.", stacklevel=5)


def param_groups(job: TrainingJob) -> dict[nn.Parameter, ParamGroup]:
    new = getattr(job.config, "new_learning_rate", job.config.learning_rate)
    every = dict.fromkeys(joined(job.model, job.guide).parameters(), ParamGroup(new))
    return every | pretrained_groups(job)


def pretrained_groups(job: TrainingJob) -> dict[nn.Parameter, ParamGroup]:
    """An encoder has a rate of its own. At a decoder's, BERT ends with one output for all texts."""
    config, networks = job.config, joined(job.model, job.guide)
    parts = [part for part in networks.modules() if isinstance(part, Pretrained)]
    encoders = {*parts} - {*job.model.decoder.modules()}
    if config.changed("encoder_learning_rate") and not encoders:
        raise InputError("There is no pretrained encoder, so nothing takes encoder_learning_rate.")
    return {
        weight: ParamGroup(
            config.encoder_learning_rate if part in encoders else config.learning_rate
        )
        for part in parts
        for weight in part.parameters()
    }


def start_word_tables(
    model: "TextModel", parts: Iterable[nn.Module], corpus: Corpus, seed: int
) -> None:
    """Give each `WordTable` among `parts` the corpus's commonest tokens, and vectors for them."""
    if tables := [part for part in parts if isinstance(part, WordTable)]:
        lexicon = lexicon_of(model, corpus, max(table.weight.shape[1] for table in tables), seed)
        for table in tables:
            table.start_from(lexicon)


def lexicon_of(model: "TextModel", corpus: Corpus, width: int, seed: int) -> Lexicon:
    def words(document: Document) -> np.ndarray:
        encoding = model.decoder.tokenizer.encoding(document)
        return np.append(encoding.title, encoding.tokens) if model.conditional else encoding.tokens

    with seeded(seed, torch.device("cpu")):
        return make_lexicon(map(words, corpus), len(corpus), model.decoder.vocabulary, width)
