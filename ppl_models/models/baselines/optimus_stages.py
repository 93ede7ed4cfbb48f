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
from ppl_models.protocol import require_guide
from ppl_models.run.job import TrainingJob, TrainingPlan
from ppl_models.run.objective import MakeObjective
from ppl_models.text.decoders.counts import CountDecoder
from ppl_models.text.decoders.output_table import OutputTable
from ppl_models.text.stages import began_new, decoder_stage, pretrained_groups
from ppl_models.train.optimizer import FusedAdamW, ParamGroup
from ppl_models.train.weights import joined

_BATCH_TOKENS, _TOPIC_BATCH_TOKENS = 200, 1600
_TOPIC_EPOCHS, _MOST_TOPIC_STEPS, _TOPIC_STEPS_A_STEP = 5, 3000, 12
_TOPIC_GROUP = ParamGroup(3e-3)
_PROBED = 12  # tokens
_STATE_SPEED = 6e-3  # a learning rate, if the map led to the last state directly


def plan_optimus(job: TrainingJob, make_objective: MakeObjective) -> TrainingPlan:
    model, config, training, is_new = job.model, job.config, job.split.training, began_new(job)
    decoder, loader = model.decoder, loader_of(job, _BATCH_TOKENS)
    if is_new and not job.resuming and (config.steps != 0 or config.topic_steps):
        model.start_word_tables([*joined(model, job.guide).modules()], training, config.seed)
        model.start_guide(job, loader)
    # Now the keys learn too, and must not do so fast. A z that makes an early layer's key large
    # draws all attention to the memory, and every token then acts as the start of a text.
    second = decoder_stage(job, loader=loader, make_objective=make_objective)
    if config.topic_steps == 0 or config.freeze_model:
        return job.plan([second])
    topic_loader = job.loader(job.batch_size_for(_TOPIC_BATCH_TOKENS))
    if (steps := config.topic_steps) is None:
        steps = min(_TOPIC_EPOCHS * len(topic_loader.epoch(0)), _MOST_TOPIC_STEPS)
        steps = steps if config.steps is None else min(steps, _TOPIC_STEPS_A_STEP * config.steps)

    @cache  # made when it is first needed
    def counts() -> CountDecoder:
        tokens = [decoder.tokenizer.start, *model.marked(training[0])[:-1][: _PROBED - 1]]
        with in_mode(decoder, training=False):
            start, jacobian = decoder.linearise(torch.tensor(tokens, device=model.device))
        gain = jacobian.square().sum(0).median().sqrt().item()
        if isinstance(first.optimizer, FusedAdamW):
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
        make_objective=make_objective,
    )
    return job.plan([first, second], given_may_win=not is_new)
