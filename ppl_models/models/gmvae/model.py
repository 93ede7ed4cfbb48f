"""The Gaussian-mixture VAE of the NoRBERT paper (eq. 2), and its conditional forms (appendix A)."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal, get_args

import pyro
import torch
from pyro.distributions import Categorical, MixtureSameFamily, Normal
from torch import Tensor, nn
from torch.distributions import Distribution

from ppl_models.data.config import MatrixConfig
from ppl_models.data.vectors import Rows, Vectors
from ppl_models.errors import InputError
from ppl_models.infer.mode import SelfRegistering, evaluating
from ppl_models.infer.traces import run_sites
from ppl_models.models.gmvae.config import (
    ConditionalConfig,
    GMVAETrainConfig,
    Output,
    ShapedConfig,
)
from ppl_models.models.gmvae.networks import MLP, Standardiser, loc_and_scale
from ppl_models.models.gmvae.reconstruct import health, reconstruct
from ppl_models.models.gmvae.start import fit_pca, pca_posterior, start_mixture
from ppl_models.models.gmvae.training import plan_gmvae
from ppl_models.protocol import require_guide
from ppl_models.run.config import ModelSettings
from ppl_models.run.job import TrainingJob, TrainingPlan

_START_NUMBERS = 2**25  # of the data, from which the weights start: 128 MB
_AT_ONCE = 256  # vectors

_USUAL = ShapedConfig.model_construct()


class GMVAE(SelfRegistering):
    """p(x, z, w) = p(w) sum_y p(y) p(z | w, y) p(x | z), with the component y summed out.

    Its sites, in the plate `vectors`, are `w` [w_dim], `z` [z_dim] and the observed `x` [dim]. Its
    guide is `GMVAEGuide`. A size that is None is the preset's, which docs/models/gmvae.md lists.

    Args:
        dim: That of x.
        condition_dim: Above 0, each vector comes with a condition h of this size.
        conditioning: "b" conditions z on h, and "a" conditions w.
        preset: "pca" starts as the data's probabilistic PCA. "paper" has the paper's networks.
        z_dim, w_dim: The dimensions of the latents.
        components: Those of the mixture.
        hidden, depth: The width of its networks, and their linear layers.
        gmvae_dropout: In them, while they train.
        noise_variance: Of p(x | z). Under "pca" it is learned unless it is given.

    Examples:
        >>> mixture = ppl.GMVAE(8, components=2)
        >>> ppl.fit(mixture, ppl.guides.GMVAEGuide(mixture), vectors, steps=2)
        <Run of gmvae with GMVAEGuide>
    """

    kind = "gmvae"
    settings = ModelSettings(
        ConditionalConfig, GMVAETrainConfig, reading=MatrixConfig, default_guide="gmvae"
    )
    started: Tensor

    def __init__(
        self,
        dim: int,
        *,
        condition_dim: int = 0,
        conditioning: Literal["a", "b"] = _USUAL.conditioning,
        preset: Literal["pca", "paper"] = _USUAL.preset,
        z_dim: int | None = None,
        w_dim: int | None = None,
        components: int | None = None,
        hidden: int | None = None,
        depth: int | None = None,
        gmvae_dropout: float | None = None,
        noise_variance: float | None = None,
    ) -> None:
        sizes = ShapedConfig.of(
            dim=dim,
            condition_dim=condition_dim,
            conditioning=conditioning,
            preset=preset,
            z_dim=z_dim,
            w_dim=w_dim,
            components=components,
            hidden=hidden,
            depth=depth,
            gmvae_dropout=gmvae_dropout,
            noise_variance=noise_variance,
        )
        super().__init__()
        self.sizes = sizes = sizes.for_dim(sizes.dim)
        self.options = sizes.model_dump()
        self.dim, self.condition_dim = sizes.dim, sizes.condition_dim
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

        Args:
            vectors: `Vectors`, or a matrix.

        Examples:
            >>> ppl.GMVAE(8).start_from(vectors)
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
            to_z, scale = self.linear_posterior()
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

    def batches(self, vectors: Any, size: int = 256, *, seed: int = 0) -> Iterator[Rows]:
        """One shuffled epoch, on the model's device.

        Args:
            vectors: `Vectors`, or a [rows, dim] array or tensor.
            size: The rows in a batch.
            seed: Of their order.
        """
        return map(self.collate, self.keep(vectors).shuffled(size, seed=seed))

    def collate(self, vectors: Any) -> Rows:
        if isinstance(vectors, list):
            vectors = Rows.join(vectors)
        rows = vectors if isinstance(vectors, Rows) else self.keep(vectors).rows()
        return rows.to(self.log_variance)

    @classmethod
    def options_from(cls, vectors: Vectors) -> dict[str, Any]:
        return {"dim": vectors.dim, "condition_dim": vectors.condition_dim}

    def training_plan(self, job: TrainingJob) -> TrainingPlan:
        return plan_gmvae(job)

    def run_method(self, name: str, guide: Any) -> Callable[..., Tensor] | None:
        methods: dict[str, Callable[..., Tensor]] = {
            "sample": self._sample,
            "reconstruct": partial(self._reconstruct, guide),
        }
        return methods.get(name)

    def scoring_groups(self, kept: Vectors) -> list[range]:
        return [range(len(kept))[at : at + _AT_ONCE] for at in range(0, len(kept), _AT_ONCE)]

    def more_scores(self, guide: Any, kept: Vectors, table: Any, seed: int) -> dict[str, Any]:
        found = health(self, guide, map(self.collate, kept.parts(_AT_ONCE)))
        return {**found._asdict(), "components": self.sizes.components}

    def linear_posterior(self) -> tuple[Tensor, Tensor]:
        """For the model's linear part: the matrix that takes x to E[z | x], and z's scales."""
        assert self.linear is not None
        return pca_posterior(self.linear.weight, self.log_variance.exp())

    @torch.no_grad()
    def _sample(self, n: int | None, condition: Any, noisy: bool, seed: int | None) -> Tensor:
        h = None if condition is None else Vectors(condition).rows().x
        self.require_sizes(self.dim, 0 if h is None else h.shape[1])
        if n is None:
            n = 1 if h is None else len(h)
        if n < 1 or (h is not None and len(h) not in (1, n)):
            raise InputError("n is 1 or more, and a condition has one row, or one for each sample.")
        blank = Rows(torch.zeros(n, self.dim), None if h is None else h.expand(n, -1))
        with evaluating(self, None, seed):
            p_x = run_sites(self, self.collate(blank))["x"]["fn"]
            return (p_x.sample() if noisy else p_x.mean).cpu()

    def _reconstruct(self, guide: Any, vectors: Any, output: Output, seed: int | None) -> Tensor:
        if output not in get_args(Output):
            raise InputError(f"output cannot be {output!r}. It is sample, noisy or mean.")
        parts = self.keep(vectors).parts(_AT_ONCE)
        with evaluating(self, require_guide(guide), seed):
            found = [reconstruct(self, guide, self.collate(each), output).cpu() for each in parts]
        return torch.cat(found)
