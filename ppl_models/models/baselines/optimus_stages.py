"""Optimus's two stages. Its authors pretrain on Wikipedia, and a cheap stage takes that place.

In it token counts stand in for the decoder, and z learns to name its text's words through the last
layer's memory. The encoder is frozen there, so it reads each text once.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from ppl_models.infer.mode import in_mode
from ppl_models.models.baselines.batches import loader_of
from ppl_models.run.job import TrainingJob, TrainingPlan
from ppl_models.run.protocol import require_guide
from ppl_models.text.decoders.counts import CountDecoder
from ppl_models.text.decoders.output_table import OutputTable
from ppl_models.text.stages import (
    is_trial,
    last_stage,
    param_groups,
    plan_one_stage,
    pretrained_groups,
    started,
)
from ppl_models.train.completed import Work
from ppl_models.train.optimizer import ParamGroup

_BATCH_TOKENS, _TOPIC_BATCH_TOKENS = 200, 1600
_TOPIC_EPOCHS, _MOST_TOPIC_STEPS, _TOPIC_STEPS_A_STEP = 5, 3000, 12
_TOPIC_GROUP = ParamGroup(3e-3)
_PROBED = 12  # tokens
_STATE_SPEED = 6e-3  # a learning rate, if the map led to the last state directly


def plan_optimus(job: TrainingJob) -> TrainingPlan:
    model, config, training = job.model, job.config, job.split.training
    decoder, loader = model.decoder, loader_of(job, _BATCH_TOKENS)
    basis = started(job, lambda _: model.start_guide(job.guide, loader))
    if config.topic_steps == 0 or config.freeze_model:
        return plan_one_stage(job, loader=loader)
    topic_loader = loader_of(job, _TOPIC_BATCH_TOKENS, fixed=False)
    if (steps := config.topic_steps) is None:
        steps = min(_TOPIC_EPOCHS * len(topic_loader.epoch(0)), _MOST_TOPIC_STEPS)
        steps = steps if config.steps is None else min(steps, _TOPIC_STEPS_A_STEP * config.steps)
        steps = basis.missing("topics", steps, config.minutes_for_each(1), not is_trial(job))

    @cache  # made when it is first needed: on resuming, that is after the weights have loaded
    def counts() -> CountDecoder:
        tokens = [decoder.tokenizer.start, *model.marked(training[0])[:-1][: _PROBED - 1]]
        with in_mode(decoder, training=False):
            start, jacobian = decoder.linearise(torch.tensor(tokens, device=model.device))
        gain = jacobian.square().sum(0).median().sqrt().item()
        first.optimizer.set_peak(decoder.to_memory.weight, _STATE_SPEED / max(gain, 1e-3))

        def to_output(z: Tensor) -> Tensor:
            return (decoder.last_value(z) - start) @ jacobian

        return CountDecoder(
            lambda found: OutputTable(decoder.lm, to_output, found),
            map(model.marked, training),
            decoder.tokenizer.end,
            decoder.marker,
            context=False,
        )

    groups: dict[Any, ParamGroup] = dict.fromkeys(
        require_guide(job.guide).parameters(), _TOPIC_GROUP
    )
    groups |= dict.fromkeys(groups.keys() & pretrained_groups(job).keys(), ParamGroup(0.0))
    # The bias learns as fast as the weight, or a direction of z would be held constant to be one.
    groups |= dict.fromkeys(decoder.to_memory.parameters(), ParamGroup(_STATE_SPEED, 0.0))
    first = job.stage(
        "topics",
        steps=steps,
        loader=topic_loader,
        param_groups=groups,
        within=lambda: model.scored_by(counts()),
    )
    # Now the keys learn too, and must not do so fast. A z that makes an early layer's key large
    # draws all attention to the memory, and every token then acts as the start of a text.
    second = job.stage(last_stage(job), loader=loader, param_groups=param_groups(job))
    basis = basis.plus({"topics": Work(chosen=bool(config.topic_steps))})
    return job.plan([first, second], basis=basis, given_may_win=not is_trial(job))
