"""Inside a GMVAE: the use of its components, their tokens, and how much noise each token gets."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.stats import spearmanr

from ppl_models.analysis.sampling import studying
from ppl_models.errors import InputError
from ppl_models.models.gmvae.model import GMVAE
from ppl_models.models.gmvae.reconstruct import component_shares, health, reconstruct
from ppl_models.protocol import kind_of, offered, require_guide
from ppl_models.run.intervals import Interval, bootstrap
from ppl_models.run.run import Run
from ppl_models.run.views import Shown

_AT_ONCE = 256
_TYPICAL = 8  # tokens shown for a component
_LEAST_TOKENS = 10  # distinct ones, for a correlation
_POOR = 0.5  # of the variance


@dataclass(frozen=True, repr=False)
class Components(Shown):
    """noise is a vector's squared error after the GMVAE, over the data's whole variance.

    components: each one's `share` of the responsibility, and its `typical` tokens.
    tokens: each one's `count` and mean `noise`. None if the vectors have no tokens.
    rarity: Spearman's correlation of a token's rarity with its noise, with a 95% interval.
    """

    vectors: int
    explained_variance: float | None
    components_in_use: int
    components: pd.DataFrame
    tokens: pd.DataFrame | None
    rarity: Interval | None

    title = "Is the GMVAE collapsed?"

    @property
    def verdict(self) -> str:
        kept, size = self.explained_variance or 0.0, len(self.components)
        few = self.components_in_use < min(2, size)
        opening = "Yes." if kept < 0.05 else "Partly." if kept < _POOR or few else "No."
        words = (
            f"{opening} Its reconstructions explain {kept:z.0%} of the variance, and "
            f"{self.components_in_use} of its {size} components are in use."
        )
        if self.rarity is None:
            return words
        more = (
            "more" if self.rarity.low > 0 else "less" if self.rarity.high < 0 else "no clearly more"
        )
        return f"{words} Rare tokens get {more} noise than common ones."

    def figures(self) -> dict[str, str]:
        kept = self.explained_variance or 0.0
        rows = {
            "explained variance": f"{kept:z.2f}, over {self.vectors:,} vectors",
            "components in use": f"{self.components_in_use} of {len(self.components)}",
        }
        if self.rarity is not None:
            rows["rank correlation of noise with rarity"] = "{:.2f} ({:.2f} to {:.2f})".format(
                *self.rarity
            )
        return rows

    def tables(self) -> dict[str, pd.DataFrame]:
        if self.tokens is None:
            return {}
        return {"The tokens typical of each component": self.components.reset_index()}


def components(
    run: Run, data: Any, *, tokens: Sequence[str] | None = None, seed: int = 0
) -> Components:
    """Is the GMVAE collapsed? The use of its components, and the noise that it gives each token.

    Args:
        run: Of a GMVAE, or of a model that has one as its layer.
        data: Vectors for the first, and texts for the second.
        tokens: For vectors, the name of each.
        seed: Of every random draw.

    Returns:
        Tables of `components` and `tokens`, with a `verdict` in words.

    Examples:
        >>> len(ppl.analysis.components(gmvae_run, vectors).components)
        2
    """
    with studying(run, seed):
        if layer_and_inputs := offered(run.model, "components"):
            if tokens is not None:
                raise InputError(
                    "tokens is for vectors. This model finds its texts' tokens itself."
                )
            model, guide, batches, tokens = layer_and_inputs(data, seed)
        elif not isinstance(run.model, GMVAE):
            raise InputError(f"A model of the kind {kind_of(run.model)} has no GMVAE to study.")
        else:
            model, guide = run.model, require_guide(run.guide)
            batches = [model.collate(part) for part in model.keep(data).parts(_AT_ONCE)]
        count = sum(map(len, batches))
        if tokens is not None and len(tokens) != count:
            raise InputError(f"There are {len(tokens):,} tokens for {count:,} vectors.")
        shares = torch.cat([component_shares(model, guide, each) for each in batches]).cpu().numpy()
        errors = [(each.x - reconstruct(model, guide, each, "sample")) for each in batches]
        variance = torch.cat([each.x for each in batches]).var(0).sum()
        noise = (torch.cat(errors).square().sum(1) / variance).cpu().numpy()
        found = health(model, guide, batches)
    table = pd.DataFrame({"share": shares.mean(0)}).rename_axis("component")
    by_token = rarity = None
    if tokens is not None:
        names = np.array(list(map(str, tokens)), dtype=object)
        table["typical"] = _typical(pd.DataFrame(shares).groupby(names).sum())
        by_token = pd.Series(noise).groupby(names).agg(count="count", noise="mean")
        # Noise is skewed, so the mean of a few occurrences tends to be low. That of ranks does not.
        rarity = _rarity(by_token["count"], pd.Series(noise).rank().groupby(names).mean(), seed)
    table = table.sort_values("share", ascending=False)
    return Components(count, *found, table, by_token, rarity)


def _typical(counts: pd.DataFrame) -> pd.Series:
    """From [tokens, components]: those that add most to a component's KL from all the tokens."""
    expected = np.outer(counts.sum(axis=1), counts.sum() / counts.to_numpy().sum())
    excess = counts * np.log((counts + 1e-9) / (expected + 1e-9))
    return excess.apply(lambda own: " ".join(own[own > 0.5].nlargest(_TYPICAL).index))


def _rarity(counts: pd.Series, ranks: pd.Series, seed: int) -> Interval | None:
    if len(counts) < _LEAST_TOKENS or counts.nunique() < 3:
        return None
    rarity, noise = -counts.to_numpy(), ranks.to_numpy()
    return bootstrap(lambda at: spearmanr(rarity[at], noise[at]).statistic, len(counts), seed)
