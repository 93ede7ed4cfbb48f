"""What to do next, from a run's history and from how its latents are used."""

from dataclasses import dataclass

from ppl_models.analysis.collapse import Collapse
from ppl_models.run.run import Run
from ppl_models.run.views import Shown

_MOVING = 0.002  # the share of the validation loss by which it must change to count


@dataclass(frozen=True, repr=False)
class Advice(Shown):
    steps: list[str]

    title = "What next?"

    @property
    def verdict(self) -> str:
        return " ".join(self.steps) or "Neither the training nor the latents show a fault."


def advice(run: Run, health: Collapse, trained_on: int) -> Advice:
    """`trained_on` counts the documents of the report that the run has trained on."""
    steps = _from_the_losses(run)
    if health.collapsed:
        steps.append(
            "The latents are unused, so the topics mean nothing: train with a rate, such as "
            "--rate 40."
        )
    if trained_on > health.documents / 2:
        steps.append("To judge the model's health, analyze documents that it has not trained on.")
    return Advice(steps)


def _from_the_losses(run: Run) -> list[str]:
    if not run.history:
        return []
    own = [each for each in run.history if each["stage"] == run.history[-1]["stage"]]
    valid = [(each["step"], each["loss"]) for each in own if each["split"] == "valid"]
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
