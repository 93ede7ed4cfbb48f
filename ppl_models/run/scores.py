"""What `Run.evaluate` returns for a likelihood, and how it reads."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import pandas as pd

from ppl_models.data.joining import Sources
from ppl_models.errors import counted
from ppl_models.run.comparable import require_comparable
from ppl_models.run.intervals import Interval, bootstrap, perplexity_ratio

TOLERATED = 0.1  # the share of the documents whose annealing may be loose, with no warning
_IN_ROWS = ("perplexity", "perplexity_se", "bits_per_byte", "tokens", "bytes")
_SHOWN = (*_IN_ROWS, "predictive_over")


class LooseWarning(UserWarning):
    """An estimate of log p(x) is probably too low, by more than its standard error says.

    Examples:
        >>> import warnings
        >>> with warnings.catch_warnings(action="ignore", category=ppl.LooseWarning):
        ...     scores = run.evaluate(corpus[:2], particles=2)
    """


@dataclass(frozen=True, repr=False)
class Scores:
    """A pair's estimates of log p(x), as sums over the documents in nats.

    The `figures` are attributes too: each KL under its metric's name, `perplexity` and its
    relatives if the model counts tokens, and any of the model's own. If the model has latents of
    the corpus, each document's p(x) is the predictive, and `predictive_over` names them.

    Attributes:
        kl: By site, or by family of numbered sites.
        observed: log p(site | text), for each observed site beside a text. If the text depends on
            the site, this is log p(site), the figure `given` names it, and the scores are given it.
        log_likelihood_se: Its standard error over the estimator's own draws, for "ais" alone.
        estimator, particles: Those that were used.
        ess, pareto_k: Medians over the documents.
        loose: The number of documents whose estimate is probably too low.
        trained_on: The number of documents whose text the model has trained on.
        per_document: A row for each document, in their order. A long one's is the sum over its
            pieces, with the worst of their `ess`, `pareto_k` and `loose`.
        per_piece: The same columns, with a row for each piece as the model read it.
    """

    documents: int
    skipped: int
    trained_on: int
    log_likelihood: float
    log_likelihood_se: float | None
    elbo: float
    reconstruction: float
    kl: dict[str, float]
    observed: dict[str, float]
    ess: float
    pareto_k: float | None
    loose: int
    estimator: str
    particles: int
    temperatures: int | None
    refine: int
    seed: int
    figures: dict[str, Any]
    per_document: pd.DataFrame = field(compare=False)
    per_piece: pd.DataFrame = field(compare=False)
    conditions: dict[str, Any] = field(compare=False)  # that another must share, to compare
    noun: str = field(default="document", compare=False)

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("figures", ()):
            return self.figures[name]
        hint = " The model needs a method token_count(document)." if name in _IN_ROWS else ""
        raise AttributeError(f"These scores have no {name}.{hint}")

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.figures]

    def __repr__(self) -> str:
        rows = self.rows()
        return "\n".join(f"{name:<{max(map(len, rows))}}  {value}" for name, value in rows.items())

    @property
    def measures(self) -> str:
        return "perplexity" if "perplexity" in self.figures else "density"

    def to_dict(self) -> dict[str, Any]:
        """Every figure but the tables, with no nesting."""
        own = {each.name: getattr(self, each.name) for each in fields(self) if each.compare}
        beside = {f"log_prob_{site}": value for site, value in own.pop("observed").items()}
        del own["kl"]
        return own.pop("figures") | own | beside

    def against(self, other: "Scores") -> Interval:
        """This perplexity over `other`'s, or with no perplexity this log p(x) less `other`'s.

        Returns:
            The `estimate`, and the ends `low` and `high` of its paired 95% interval.
        """
        require_comparable(self, other)
        ours, theirs = self.per_document, other.per_document
        if self.measures == "perplexity":
            columns = (ours.log_likelihood, theirs.log_likelihood, ours.tokens)
            log_p, other_log_p, tokens = (column.to_numpy() for column in columns)
            return perplexity_ratio(log_p, other_log_p, tokens, self.seed)
        gaps = (ours.log_likelihood - theirs.log_likelihood).to_numpy()
        return bootstrap(lambda at: gaps[at].mean(), len(gaps), self.seed)

    def versus(self, other: "Scores") -> dict[str, Any]:
        """`against`, as the command reports it."""
        estimate, *interval = self.against(other)
        about = {"interval": interval, "trained_on": other.trained_on}
        if self.measures == "perplexity":
            return {"perplexity": other.perplexity, "ratio": estimate, **about}
        return {"difference": estimate, **about}

    def rows(self, versus: Mapping[str, Any] | None = None) -> dict[str, str]:
        """The figures in words, by their labels."""
        n, each = self.documents, f"nats a {self.noun}"
        bound = "an upper" if self.measures == "perplexity" else "a lower"
        is_known = self.estimator == "ais" and self.per_piece.loose.mean() <= TOLERATED
        kind = "" if is_known else f"{bound} bound, "
        method = (
            f" ({kind}by {self._method})" if self.kl or "predictive_over" in self.figures else ""
        )
        log_p, count = f"{self.log_likelihood / n:.2f} {each}", f"{n:,}"
        if len(self.per_piece) > n:
            count += f" in {len(self.per_piece):,} pieces"
        if self.log_likelihood_se is not None:
            log_p += f", with a Monte Carlo error of {self.log_likelihood_se / n:.2f}"
        rows = {"log p(x)": log_p + method}
        if self.measures == "perplexity":
            error = "" if self.perplexity_se is None else f" ± {self.perplexity_se:.2f}"
            rows = {"perplexity": f"{self.perplexity:.2f}{error}{method}", "log p(x)": log_p}
            count += f" ({self.tokens:,} tokens)"
        if "bits_per_byte" in self.figures:
            rows["bits per byte"] = f"{self.bits_per_byte:.4f}"
        if shared := self.figures.get("predictive_over"):
            rows["predictive"] = f"p(x) is averaged over the guide's posterior of {shared}"
        rows[f"{self.noun}s"] = f"{count}, {self.skipped:,} skipped"
        given = self.figures.get("given", "")
        for site, value in self.observed.items():
            label = f"log p({site})" if site in given.split(", ") else f"log p({site} | x)"
            rows[label] = f"{value / n:.2f} {each}"
        if given:
            rows = {name.replace("p(x)", f"p(x | {given})"): value for name, value in rows.items()}
        if self.kl:
            k = "" if self.pareto_k is None else f", Pareto k {self.pareto_k:.1f}"
            rows |= {
                "ELBO": f"{self.elbo / n:.2f} {each}",
                "reconstruction": f"{self.reconstruction / n:.2f} {each}",
                "KL": kl_levels(self.figures, n, self.noun),
                "weights": f"effective sample size {self.ess:.1f}{k} (medians); "
                f"{self.loose:,} loose",
            }
        for name, value in self.figures.items():
            if not (name.startswith("kl_") or name in _SHOWN or value is None):
                rows[name.replace("_", " ")] = (
                    f"{value:.3f}" if isinstance(value, float) else str(value)
                )
        if versus and "ratio" in versus:
            rows["against"] = (
                f"{versus['ratio']:.3f} times the other run's perplexity of "
                f"{versus['perplexity']:.2f} ({in_words(versus['interval'], '.3f')})"
            )
        elif versus:
            rows["against"] = (
                f"{versus['difference']:+.2f} {each} from the other run's log p(x) "
                f"({in_words(versus['interval'], '+.2f')})"
            )
        return rows

    @property
    def _method(self) -> str:
        if self.estimator == "ais":
            return f"annealed importance sampling with {counted(self.particles, 'chain')}"
        name = "SMC" if self.estimator == "smc" else "importance sampling"
        refined = f" after {counted(self.refine, 'step')} of refinement" if self.refine else ""
        return f"{name} with {counted(self.particles, 'particle')}{refined}"


def joined_estimates(sources: Sources, pieces: pd.DataFrame) -> pd.DataFrame:
    """Estimates of log p(x) for whole documents, from the independent ones of their pieces."""
    errors = dict.fromkeys(("log_likelihood_se", "se"), lambda own: math.hypot(*own))
    return sources.table(pieces, ess="min", pareto_k="max", loose="any", **errors)


def in_words(interval: list[float], style: str) -> str:
    low, high = interval
    return f"95% interval {low:{style}} to {high:{style}}"


def kl_levels(figures: Mapping[str, Any], count: int, noun: str) -> str:
    """Each KL in `figures`, over `count`. Empty if it has none."""
    kls = {name[3:]: kl for name, kl in figures.items() if name[:3] == "kl_"}
    held = {name: kl for name, kl in kls.items() if kl} or kls  # a level that a model lacks has 0
    levels = [f"{kl / count:.2f} {name}" for name, kl in held.items()]
    return f"{' + '.join(levels)} nats a {noun}" if levels else ""
