"""How far can annealing be from log p(x)? Both bounds, on documents drawn from the model."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from ppl_models.analysis.sampling import Mean, kept_documents, studying
from ppl_models.errors import InputError, counted
from ppl_models.infer.ais.annealing import Annealer, searching
from ppl_models.infer.check.guide import require_valid
from ppl_models.infer.config import EstimatorConfig
from ppl_models.infer.estimators import resolved
from ppl_models.infer.mode import collated, device_of
from ppl_models.infer.simulation import simulated
from ppl_models.infer.structure import structure_of
from ppl_models.progress import progress_bar
from ppl_models.run.run import Run
from ppl_models.run.views import Shown

_NARROW = 1.5  # nats


@dataclass(frozen=True, repr=False)
class Bracket(Shown):
    """In nats a document. In expectation, log p(x) lies between `lower` and `upper`.

    per_document: `lower`, `upper`, and the number of `temperatures`.
    """

    lower: Mean
    upper: Mean
    width: Mean
    particles: int
    per_document: pd.DataFrame

    title = "How near is annealing to log p(x)?"

    @property
    def verdict(self) -> str:
        most = max(0, self.width.value + 2 * self.width.se)
        advice = " More particles or temperatures would narrow that." if most > _NARROW else ""
        return (
            f"On documents drawn from the model, the estimate is at most about {most:.1f} nats a "
            f"document too low.{advice} Real documents may be harder."
        )

    def figures(self) -> dict[str, str]:
        documents = counted(len(self.per_document), "document")
        return {
            "lower bound": f"{self.lower.value:.2f} nats a document",
            "upper bound": f"{self.upper.value:.2f}",
            "width": f"{self.width}, over {documents} with {counted(self.particles, 'chain')}",
        }


def bracket(
    run: Run,
    texts: Any,
    *,
    particles: int | None = None,
    temperatures: int | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Bracket:
    """Bound log p(x) from both sides, by bidirectional Monte Carlo (Grosse et al., 2015).

    The latents that made a document are an exact draw from its posterior. Annealing backwards from
    them gives an upper bound, beside the lower one that `evaluate` gives.

    Args:
        run: Of any model that the estimator "ais" takes.
        texts: One document is drawn from the model for each of these. They lend only what the
            model is given, such as a title, fields or a size.
        particles, temperatures: As for `Run.evaluate`.
        seed: Of every random draw.
        progress: Whether to show a progress bar.

    Returns:
        The `lower` and `upper` bounds, the `width` between them, and a `verdict` in words.

    Examples:
        >>> toy = ppl.LinearGaussian()
        >>> found = ppl.analysis.bracket(ppl.Run(toy, ppl.guides.MeanField(toy)), toy.sample(2))
        >>> found.width.value < 0.5
        True
    """
    config = EstimatorConfig.of(estimator="ais", particles=particles, temperatures=temperatures)
    model, guide, documents, rows = run.model, run.guide, kept_documents(run, texts, 2), []
    with studying(run, seed), searching(model):
        first = collated(model, documents[:1], device_of(model, guide))
        vectorized, config = (
            require_valid(model, guide, first),
            resolved(config, model, guide, first),
        )
        chains: Any = config.particles
        if shared := structure_of(model, first).names("latent", "corpus"):
            raise InputError(
                f'"{shared[0]}" is a latent of the whole corpus, so one simulated document gives '
                "no upper bound. To check annealing, compare evaluate at two numbers of particles."
            )
        with progress_bar(
            total=len(documents), desc="bracketing", unit="doc", disable=not progress
        ) as bar:
            for batch, latents, *_ in simulated(model, guide, documents, for_the_guide=False):
                annealer = Annealer(model, guide, batch, chains, temperatures, vectorized)
                found = annealer.forward()
                lower, upper = found.log_likelihood, annealer.upper_bound(found, latents)
                rows.append((lower.item(), upper.item(), annealer.temperatures))
                bar.update()
    table = pd.DataFrame(rows, columns=["lower", "upper", "temperatures"])
    width = Mean.of(table.upper - table.lower)
    return Bracket(Mean.of(table.lower), Mean.of(table.upper), width, chains, table)
