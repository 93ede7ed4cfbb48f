"""What the training of every model of text has: its learning rates, part by part."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from ppl_models.errors import InputError, warn
from ppl_models.run.job import TrainingJob
from ppl_models.text.pretrained import Pretrained
from ppl_models.train.config import NewWeights
from ppl_models.train.optimizer import ParamGroup
from ppl_models.train.svi import SVIStage
from ppl_models.train.weights import joined


def decoder_stage(
    job: TrainingJob, groups: Mapping[nn.Parameter, ParamGroup] | None = None, **options: Any
) -> SVIStage:
    """The last stage. `groups` replace the usual ones of their weights."""
    warn_of_unread_titles(job)
    if job.config.freeze_model:  # warming up keeps a decoder from giving up on its latents
        options["warming"] = []
    name = "guide" if job.config.freeze_model else "decoder"
    return job.stage(name, param_groups={**param_groups(job), **(groups or {})}, **options)


def may_start_from_data(job: TrainingJob) -> bool:
    """Whether the model is about to take the first steps of this run."""
    return not (job.resuming or job.config.trains_guide_alone or job.config.steps == 0)


def began_new(job: TrainingJob) -> bool:
    """Whether the model had never trained when this run began, and is to train now."""
    return job.decide("is_new", job.model.is_new) and not job.config.trains_guide_alone


def warn_of_unread_titles(job: TrainingJob) -> None:
    if job.split.given.has_titles and not job.model.conditional:
        can = "conditional" in job.model.options
        cause = "it was not built with conditional=True" if can else f"{job.model.kind} takes none"
        warn(f"The model ignores the titles: {cause}.")


def param_groups(job: TrainingJob) -> dict[nn.Parameter, ParamGroup]:
    config = job.config
    new = config.new_learning_rate if isinstance(config, NewWeights) else None
    group = ParamGroup(new or config.learning_rate)
    every = dict.fromkeys(joined(job.model, job.guide).parameters(), group)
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
