"""The Gaussian-mixture VAE of the NoRBERT paper (eq. 2), and its conditional forms (appendix A)."""

import math
from collections.abc import Iterator
from typing import Any

import pyro
import torch
from pyro.distributions import Categorical, MixtureSameFamily, Normal
from torch import Tensor, nn
from torch.distributions import Distribution

from ppl_models.data.options import Lengths
from ppl_models.data.rows import Rows
from ppl_models.data.vectors import Vectors
from ppl_models.errors import InputError
from ppl_models.models.mixture_start import start_mixture
from ppl_models.models.options import GMVAEOptions, GMVAEShape
from ppl_models.models.parameters import register
from ppl_models.nets.mlp import MLP, Standardiser, loc_and_scale
from ppl_models.nets.pca import fit_pca, pca_posterior

_START_NUMBERS = 2**25  # of the data, from which the weights start: 128 MB


class GMVAE(nn.Module):
    """Sites, in the plate `vectors`: `w` [w_dim], `z` [z_dim] and the observed `x` [dim].

    The component y is summed out.

    condition_dim: above 0, each vector comes with a condition h of this size.
    conditioning: "b" conditions z on h, and "a" conditions w.
    options: `preset`, `z_dim`, `w_dim`, `components`, `hidden`, `depth`, `gmvae_dropout` and
        `noise_variance`.
    """

    kind = "gmvae"
    has_custom_parts = False
    last_trained_on = ()
    started: Tensor

    def __init__(
        self, dim: int, *, condition_dim: int = 0, conditioning: str = "b", **options: Any
    ) -> None:
        super().__init__()
        shape = GMVAEShape.parse(
            {"dim": dim, "condition_dim": condition_dim, "conditioning": conditioning}
        )
        self.sizes = sizes = GMVAEOptions.parse(options).for_dim(shape.dim)
        self.options, self.trained_on = sizes.model_dump() | shape.model_dump(), set[int]()
        self.dim, self.condition_dim = shape.dim, shape.condition_dim
        self.z_dim, self.w_dim = self.options["z_dim"], sizes.w_dim
        self.from_pca = sizes.preset != "paper"
        # How much of the condition each level is given: all or none.
        self.h_for_w, self.h_for_z = (condition_dim * (conditioning == each) for each in "ab")

        self.standard, self.standard_condition = Standardiser(dim), Standardiser(condition_dim)
        self.w_prior = self.mlp(self.h_for_w, 2 * self.w_dim) if self.h_for_w else None
        self.mixture = self.mlp(self.w_dim + self.h_for_z, sizes.components * 2 * self.z_dim)
        self.decoder = self.mlp(self.z_dim, dim)
        self.linear = nn.Linear(self.z_dim, dim, bias=False) if self.from_pca else None
        self.log_variance = nn.Parameter(
            torch.tensor(math.log(sizes.noise_variance or 1.0)),
            requires_grad=sizes.noise_variance is None,
        )
        self.register_buffer("started", torch.tensor(False))

    def forward(self, batch: Rows) -> None:
        """p(w) sum_y p(y) p(z | w, y) p(x | z)"""
        register(self)
        h_w, h_z = self.conditions(batch)
        with pyro.plate("vectors", len(batch)):
            w = pyro.sample("w", self.p_w(h_w))
            z = pyro.sample("z", self.p_z(w, h_z))
            pyro.sample("x", self.p_x(z), obs=batch.x)

    def p_w(self, h: Tensor | None) -> Distribution:
        """Eq. 2b, or model A's p(w | h)"""
        if self.w_prior is None:
            return Normal(self.log_variance.new_zeros(self.w_dim), 1.0).to_event(1)
        return Normal(*loc_and_scale(self.w_prior(h))).to_event(1)

    def p_z(self, w: Tensor, h: Tensor | None) -> Any:
        """Eq. 2c and 2d, or model B's eq. 5a"""
        loc, scale = loc_and_scale(self.mixture(w, h).unflatten(-1, (self.sizes.components, -1)))
        equal = Categorical(logits=loc.new_zeros(loc.shape[:-1]))
        return MixtureSameFamily(equal, Normal(loc, scale).to_event(1))

    def p_x(self, z: Tensor) -> Any:
        """Eq. 2e, in the data's own units"""
        loc = self.decoder(z) if self.linear is None else self.decoder(z) + self.linear(z)
        scale = self.standard.scale * (self.log_variance / 2).exp()
        return Normal(self.standard.undo(loc), scale).to_event(1)

    def conditions(self, batch: Rows) -> tuple[Tensor | None, Tensor | None]:
        """The standardised condition, for w and for z. A level that does not use it gets None."""
        h = None if batch.condition is None else self.standard_condition(batch.condition)
        return (h if self.h_for_w else None), (h if self.h_for_z else None)

    def mlp(self, inputs: int, outputs: int) -> MLP:
        """A new network of this model's size. With the PCA start it gives 0 at first."""
        sizes = self.sizes
        return MLP(inputs, outputs, sizes.hidden, sizes.depth, sizes.gmvae_dropout, self.from_pca)

    @torch.no_grad()
    def start_from(self, vectors: Any) -> None:
        """Standardise as this data needs, and become its probabilistic PCA with k-means in z.

        `fit` does this for a new model. Under the preset `paper` it changes nothing.
        """
        vectors = self.keep(vectors)
        if self.linear is not None:
            rows = self.collate(vectors.rows(vectors.spread(_START_NUMBERS // self.dim + 1)))
            self.standard.start_from(rows.x)
            if rows.condition is not None:
                self.standard_condition.start_from(rows.condition)
            x = self.standard(rows.x)
            self.decoder.clear()
            self.mixture.clear()
            W, variance = fit_pca(x, self.z_dim)
            self.linear.weight.copy_(W)
            if self.sizes.noise_variance is None:
                self.log_variance.copy_(variance.log())
            to_z, scale = pca_posterior(W, self.log_variance.exp())
            start = start_mixture(x @ to_z.T, scale, W.norm(dim=0), self.sizes.components)
            self.mixture.last.bias.copy_(start.flatten())
        self.started.fill_(True)

    @property
    def device(self) -> torch.device:
        return self.log_variance.device

    def keep(self, vectors: Any) -> Vectors:
        """`Vectors`, from a matrix if need be. None is skipped."""
        vectors = vectors if isinstance(vectors, Vectors) else Vectors(vectors)
        if not len(vectors):
            raise InputError("There is no vector to use.")
        self.require_sizes(vectors.dim, vectors.condition_dim)
        return vectors

    def require_sizes(self, dim: int, condition_dim: int) -> None:
        if (dim, condition_dim) != (self.dim, self.condition_dim):
            ours, theirs = (
                f"{d} dimensions and " + (f"a condition of {c}" if c else "no condition")
                for d, c in ((self.dim, self.condition_dim), (dim, condition_dim))
            )
            raise InputError(f"This GMVAE is for vectors of {ours}. These have {theirs}.")

    def fitting(self, vectors: Any, lengths: Lengths | None = None) -> Vectors:
        if lengths is not None and any(lengths.model_dump(exclude={"skip_long"}).values()):
            raise InputError("Vectors have no tokens, so they take no limits on their length.")
        return self.keep(vectors)

    def batches(self, vectors: Any, size: int = 256, *, seed: int = 0) -> Iterator[Rows]:
        """One shuffled epoch, on the model's device."""
        return map(self.collate, self.keep(vectors).shuffled(size, seed=seed))

    def collate(self, vectors: Vectors | Rows | list[Rows]) -> Rows:
        if isinstance(vectors, list):
            vectors = Rows.join(vectors)
        rows = vectors if isinstance(vectors, Rows) else self.keep(vectors).rows()
        return rows.to(self.log_variance)

    def sentence_count(self, vector: Rows) -> int:
        """Vectors need no padding."""
        return 1


def responsibilities(mixture: Any, z: Tensor) -> Tensor:
    """Eq. 3c: p(y | w, z), [..., components], where `mixture` is p(z | w)."""
    return mixture.component_distribution.log_prob(z.unsqueeze(-2)).softmax(-1)
