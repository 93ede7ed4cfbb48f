"""What depends on what? How well z_t and z_{i-1} predict z_i, in draws from the posterior."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from scipy.stats import multivariate_normal
from sklearn.covariance import ledoit_wolf
from sklearn.linear_model import Ridge
from sklearn.preprocessing import scale

from ppl_models.analysis.contents import global_site, local_site
from ppl_models.analysis.sampling import Mean
from ppl_models.errors import InputError
from ppl_models.run.posterior import Posterior
from ppl_models.run.views import Shown

_FOLDS = 5
_LEAST = 2 * _FOLDS  # documents
_PENALTIES = (1e-4, 1e-2, 0.1, 1, 10)  # for each row
_NEGLIGIBLE = 0.05  # nats a sentence


@dataclass(frozen=True, repr=False)
class Dependence(Shown):
    """What each predictor adds to the held-out log-density of z_i, in nats a sentence.

    `z_t` and `previous` are what each adds to the other, and the `_alone` ones to nothing.
    """

    z_t: Mean
    previous: Mean
    z_t_alone: Mean
    previous_alone: Mean
    documents: int
    site: str = "z_t"  # the name of the document's latent

    title = "What depends on what?"

    @property
    def verdict(self) -> str:
        def adds(mean: Mean) -> str:
            return f"{mean.value:.2f} nats" if mean.exceeds(_NEGLIGIBLE) else "nothing clear"

        return (
            f"To predict a sentence's latent, {self.site} adds {adds(self.z_t)} to the previous "
            f"sentence's, which adds {adds(self.previous)} to {self.site}."
        )

    def figures(self) -> dict[str, str]:
        over = f"over {self.documents:,} documents"
        return {
            f"{self.site} alone": f"{self.z_t_alone} nats a sentence, {over}",
            "the previous z alone": str(self.previous_alone),
            f"{self.site}, given the previous z": str(self.z_t),
            f"the previous z, given {self.site}": str(self.previous),
        }


def dependence(posterior: Posterior) -> Dependence:
    """How well z_t and z_{i-1} predict z_i, in draws from the posterior.

    The predictors are linear, with Gaussian noise. Documents of one sentence play no part. Copies
    of a text count once, and a long document's pieces share a fold, since one would give away
    another.

    Args:
        posterior: Of 10 or more documents of several sentences. Without a z_t and a z, its
            first sites for documents and for sentences take their places.

    Returns:
        What each predictor adds, with a `verdict` in words.

    Examples:
        >>> ppl.analysis.dependence(run.posterior(labelled)).title
        'What depends on what?'
    """
    if not (posterior.by_document and posterior.by_sentence):
        raise InputError("dependence takes a latent for each document and one for each sentence.")
    site, steps = global_site(posterior), local_site(posterior)
    of_document, of_sentence = posterior[site], posterior[steps]
    if not posterior.joined(steps).draws.is_floating_point():
        raise InputError(f'dependence predicts real numbers, and "{steps}" is discrete.')
    texts, rows, sources = posterior.labels().text, [], []
    copies = texts.duplicated() & (texts != "")
    for at in posterior.sources.order:
        z_t, z = of_document.draws[:, at].reshape(len(of_document.draws), -1), of_sentence.draws[at]
        if z.shape[1] > 1 and not copies[at]:
            z = z.reshape(*z.shape[:2], -1)
            parts = (z_t[:, None].expand(-1, z.shape[1] - 1, -1), z[:, :-1], z[:, 1:])
            rows.append([each.flatten(0, 1).double() for each in parts])
            sources.append(posterior.sources.numbers[at])
    used, numbers = np.unique(sources, return_inverse=True)
    if len(used) < _LEAST:
        raise InputError(
            f"This takes {_LEAST} documents or more with several sentences, not {len(used)}."
        )
    z_t, previous, target = (torch.cat(each).numpy() for each in zip(*rows, strict=True))
    owner = np.repeat(numbers, [len(each[0]) for each in rows])
    inputs = {
        "neither": np.zeros((len(target), 1)),
        "z_t": z_t,
        "previous": previous,
        "both": np.hstack([z_t, previous]),
    }
    log_p = pd.DataFrame({name: _held_out(scale(x), target, owner) for name, x in inputs.items()})
    each = log_p.groupby(owner).mean()
    return Dependence(
        z_t=Mean.of(each.both - each.previous),
        previous=Mean.of(each.both - each.z_t),
        z_t_alone=Mean.of(each.z_t - each.neither),
        previous_alone=Mean.of(each.previous - each.neither),
        documents=len(used),
        site=site,
    )


def _held_out(x: np.ndarray, y: np.ndarray, owner: np.ndarray) -> np.ndarray:
    """log p(y | x) for each row, from a predictor that has seen nothing of its document."""
    log_p, fold = np.empty(len(y)), owner % _FOLDS

    def errors(penalty: float, train: np.ndarray, test: np.ndarray) -> np.ndarray:
        ridge = Ridge(penalty * train.sum()).fit(x[train], y[train])
        return y[test] - ridge.predict(x[test]).reshape(-1, y.shape[1])

    for held in range(_FOLDS):
        train, others = fold != held, set(range(_FOLDS)) - {held}
        # The penalty and the noise come from errors on documents that were left out in turn.
        inner = {
            penalty: np.vstack([errors(penalty, train & (fold != k), fold == k) for k in others])
            for penalty in _PENALTIES
        }
        best = min(inner, key=lambda penalty: np.square(inner[penalty]).sum())
        noise = multivariate_normal(cov=ledoit_wolf(inner[best], assume_centered=True)[0])
        log_p[~train] = noise.logpdf(errors(best, train, ~train))
    return log_p
