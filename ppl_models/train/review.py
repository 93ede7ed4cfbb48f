"""What a training's records say about how it went, and the callback that warns of that."""

import math
from collections.abc import Iterator, Sequence
from statistics import median
from typing import Self

from ppl_models.errors import counted, warn
from ppl_models.infer.objectives import ELBO
from ppl_models.train.loop import Loop
from ppl_models.train.state import Record, score_of, steps_in, validations_in
from ppl_models.train.svi import SVIStage

# By how much of its own size a score may rise before the training counts as having gone wrong.
_OVER_THE_START, _OVER_THE_GIVEN = 0.05, 0.5
_RECENT = 20  # steps
_NOISE = 3  # nats a token, by which one batch may differ from another
_FEW_STEPS = 100
_LEAST_GAIN, _LEAST_GAIN_A_TOKEN = 0.5, 0.01  # nats
_RATE_TOLERANCE = 0.15
_ADVICE = "Lower the learning rate, or train for longer."


class ClosingWarnings:
    """A callback that collects the records, and warns of what they show once training has ended."""

    def __init__(self, loop: Loop) -> None:
        self.loop, self.records = loop, list(loop.history)

    def __call__(self, record: Record) -> None:
        self.records.append(record)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        loop, records = self.loop, self.records
        if error_type is not None or loop.stop.has_error():
            return
        messages = [*risen_losses(records), *_failed_validations(records)]
        if loop.keeps_best:
            messages += _no_improvement(records, loop.stages[-1].name)
        if loop.finished:
            messages += [*_unused_latents(loop), *_missed_rate(loop)]
            messages += [text for e in loop.stages if e.review for text in e.review(loop.history)]
        for message in messages:
            warn(message)


def validation_passed(loop: Loop) -> bool:
    """Whether the new run is good enough to replace an old one."""
    if not loop.trained_scores:
        return loop.finished and not any(risen_losses(loop.history))
    trained = min(loop.trained_scores)
    for record in validations_in(loop.history, loop.stages[-1].name):
        if record["step"] > 0 or ("given" in record and not loop.given_may_win):
            continue
        before, share = score_of(record), _OVER_THE_GIVEN if "given" in record else _OVER_THE_START
        if before == math.inf and not loop.finished:  # anything would beat that
            return False
        if trained > before + share * max(abs(before), 1):
            return False
    return trained < math.inf


def risen_losses(history: Sequence[Record]) -> Iterator[str]:
    """A message for each stage whose loss is ever not finite, or ends far above where it began."""
    steps = steps_in(history)
    for stage in dict.fromkeys(record["stage"] for record in steps):
        losses = [record["loss"] for record in steps if record["stage"] == stage]
        first, last = losses[0], median(losses[len(losses) // 2 :][-_RECENT:])
        if not all(map(math.isfinite, losses)):  # only a stage of the user's own lets that pass
            yield f"In the stage {stage} the loss was not always finite."
        elif last - first > max(abs(first) / 2, _NOISE):
            yield (
                f"In the stage {stage} the loss rose from {first:.3g} to {last:.3g}. Lower the "
                "learning rates, or if it is the KL that grew, raise beta."
            )


def _failed_validations(history: Sequence[Record]) -> Iterator[str]:
    records = [record for record in history if record["split"] == "valid"]
    if failed := [record for record in records if score_of(record) == math.inf]:
        yield (
            f"The score was not finite in {len(failed)} of {counted(len(records), 'validation')}, "
            f"first at step {failed[0]['step']} of the stage {failed[0]['stage']}. Such weights "
            "never count as the best."
        )


def _no_improvement(history: Sequence[Record], stage: str) -> Iterator[str]:
    """A message if the weights that training leaves are no better than those it was given."""
    records = validations_in(history, stage)
    if not (bests := [at for at, record in enumerate(records) if record["best"]]):
        return
    best, later = records[bests[-1]], [*map(score_of, records[bests[-1] + 1 :])]
    given = next((score_of(record) for record in records if "given" in record), math.inf)
    if best["step"] == 0 and later:
        is_given = "given" in best or history[0]["stage"] == stage
        which = "that it was given" if is_given else "from before its last stage"
        yield (
            f"Training did not improve the validation score: it was {score_of(best):.4g}, and "
            f"{min(later):.4g} at best afterwards. So it keeps the weights {which}. {_ADVICE}"
        )
    if score_of(best) > given:
        yield (
            f"The validation score is {score_of(best):.4g}, which is worse than the {given:.4g} of "
            f"the model before training, when its latents or its layer were not in use. {_ADVICE}"
        )


def _unused_latents(loop: Loop) -> Iterator[str]:
    is_brief = len(steps_in(loop.history)) < _FEW_STEPS or not loop.state.step
    if is_brief or loop.config.trains_guide_alone:
        return
    gain, tokens = loop.stage.latent_gain() or (math.inf, 0)
    if math.isnan(gain):
        yield "Whether the model uses its latents is unknown, since its likelihood was not finite."
    elif gain < max(_LEAST_GAIN, _LEAST_GAIN_A_TOKEN * tokens):
        yield (
            f"The model does not use its latents: a document's own make it only {gain:z.1f} nats "
            "likelier than the prior's do. Its posterior and steering will mean little. Train for "
            "longer, or if the model takes one, set a rate."
        )


def _missed_rate(loop: Loop) -> Iterator[str]:
    elbo = loop.stage.elbo if isinstance(loop.stage, SVIStage) else None
    best = next((record for record in reversed(loop.history) if record.get("best")), None)
    if best is None or not isinstance(elbo, ELBO) or not isinstance(elbo.rate, int | float):
        return
    kl = sum(value for name, value in best.items() if name.startswith("kl_"))
    if abs(kl / elbo.rate - 1) > _RATE_TOLERANCE:
        yield (
            f"The KL on validation data is {kl:.1f} nats a document, not the rate of "
            f"{elbo.rate:g}. It needs more steps, more documents, or a rate that suits texts of "
            "this length."
        )
