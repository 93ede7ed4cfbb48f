"""What each stage of training has done to a model, over all the fits that it has had."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from ppl_models.infer.mode import trained_on
from ppl_models.infer.traces import Program

_TRIAL_STEPS = 20  # a last stage of fewer steps than this was only a trial
_TRIAL_DOCUMENTS = 64  # and so was a script of the user's that saw no more than these


class Work(NamedTuple):
    steps: int = 0
    seconds: float = 0.0
    chosen: bool = False  # the user set the stage's length


FINISHED = Work(10**9, 1e9)  # more than any stage asks for


@dataclass(frozen=True)
class Completed:
    """`fit` keeps one on the model, and a run stores it.

    Attributes:
        stages: The work of each stage, by its name.
        started_from: The size of the data from which weights were started, or 0.
        all_finished: A stage that has no entry counts as finished, as in a run of format 1.
        documents_seen: How many texts it has trained on. A user's script leaves no other record.
    """

    stages: Mapping[str, Work] = field(default_factory=dict)
    started_from: int = 0
    all_finished: bool = False
    documents_seen: int = 0

    @classmethod
    def of(cls, model: Program) -> "Completed":
        own = getattr(model, "completed", cls())
        return replace(own, documents_seen=max(own.documents_seen, len(trained_on(model))))

    def __getitem__(self, stage: str) -> Work:
        return self.stages.get(stage, FINISHED if self.all_finished else Work())

    def missing(self, stage: str, wanted: int, minutes: float | None, enough: bool = False) -> int:
        """The steps that an earlier stage lacks, where a new model would get `wanted`.

        Args:
            minutes: The most time that the stage would get, if the budget is one of time.
            enough: Count the stage as done anyway.
        """
        done = self[stage]
        enough |= done.chosen and 2 * done.steps >= wanted
        enough |= minutes is not None and done.seconds >= 60 * minutes
        return 0 if enough else max(0, wanted - done.steps)

    def is_trial(self, last_stage: str) -> bool:
        """Whether the model is new, or has had no more training than it takes to try it out."""
        if self.stages or self.all_finished:
            return self[last_stage].steps < _TRIAL_STEPS
        return self.documents_seen <= _TRIAL_DOCUMENTS

    def is_outgrown(self, documents: int) -> bool:
        """Whether weights were started from less than half as much data as this, or from none."""
        return 2 * self.started_from < documents

    def without(self, *stages: str) -> Self:
        return replace(self, stages={**self.stages, **{k: Work() for k in stages if self[k].steps}})

    def plus(self, work: Mapping[str, Work]) -> Self:
        added = {
            name: Work(
                self[name].steps + steps, self[name].seconds + seconds, self[name].chosen | chosen
            )
            for name, (steps, seconds, chosen) in work.items()
            if steps or chosen
        }
        return replace(self, stages={**self.stages, **added})


class Past(NamedTuple):
    """`before` is what the model had completed when this run first began."""

    before: Completed
    resuming: bool

    def note_left_out(self, stage: str, setting: str) -> None:
        if not self.resuming:
            flag = f"--{setting.replace('_', '-')}"
            warnings.warn(
                f"The stage {stage} is left out, since this model has had it already. To train it "
                f"further, pass {flag}, or {setting}=.",
                stacklevel=7,
            )
