"""What to do next, from a run's history and from how its latents are used."""

from dataclasses import dataclass

from ppl_models.analysis.collapse import Collapse
from ppl_models.analysis.history import history_of
from ppl_models.run.run import Run
from ppl_models.run.views import Shown

_MOVING = 0.002  # the share of the validation loss by which it must change to count


@dataclass(frozen=True, repr=False)
class Advice(Shown):
    steps: list[str]
    checked: list[str]  # what there was to look at

    title = "What next?"

    @property
    def verdict(self) -> str:
        if self.steps:
            return " ".join(self.steps)
        if not self.checked:
            return "There is no advice, since that takes validations or a guide for each document."
        return f"Nothing in {' or '.join(self.checked)} shows a fault."


def advice(run: Run, health: Collapse | None, is_mostly_seen: bool) -> Advice:
    """`is_mostly_seen` says that the run has trained on most of the report's documents."""
    valid = _validations(run)
    steps, checked = _from_the_losses(valid), ["the training"] if len(valid) > 1 else []
    if health is not None:
        checked.append("the latents")
    if health is not None and health.collapsed:
        steps.append(
            "The latents are unused, so what is read from them means nothing: train with a rate, "
            "such as --rate 40."
        )
    if is_mostly_seen:
        steps.append("To judge the model's health, analyze documents that it has not trained on.")
    return Advice(steps, checked)


def _validations(run: Run) -> list[tuple[int, float]]:
    """The last stage's steps and losses."""
    history = history_of(run)
    if "loss" not in history:
        return []
    own = history[(history.stage == history.stage.iloc[-1]) & (history.split == "valid")]
    return [(int(step), loss) for step, loss in own[["step", "loss"]].dropna().to_numpy()]


def _from_the_losses(valid: list[tuple[int, float]]) -> list[str]:
    if len(valid) < 2:
        return []
    (best_step, best), (last_step, last) = min(valid, key=lambda each: each[1]), valid[-1]
    if last - best > _MOVING * abs(last):
        return [
            f"The validation loss has risen since step {best_step:,}, whose weights are the ones "
            "that load. More documents or a lower learning rate would help, and more steps not."
        ]
    # The learning rate falls to 0, so the last stretch is flat however much is left to learn.
    _, halfway = [each for each in valid if each[0] <= last_step / 2 or each is valid[0]][-1]
    if halfway - last > _MOVING * abs(last):
        return ["The loss is still falling: train longer, with --resume and a larger budget."]
    return []
