"""The stage that trains a model and its guide with Pyro's SVI."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import count
from typing import Any, NamedTuple

import pyro
import torch
from pyro.infer import SVI
from torch import Tensor, nn

from ppl_models.hardware import pick_precision
from ppl_models.infer.elbo import ELBO
from ppl_models.infer.mode import in_mode
from ppl_models.infer.terms import no_guide
from ppl_models.nets.precision import allow_precision
from ppl_models.seeding import derive_seed, seeded
from ppl_models.train.kl_weights import KLWeights
from ppl_models.train.optimiser import WEIGHT_DECAY, FusedAdamW
from ppl_models.train.options import Training
from ppl_models.train.weights import prefixed, under

_RATE_WARMUP = 0.05  # the share of a stage in which the learning rates rise


class Objective(nn.Module):
    """The loss of a batch, as one module that holds every weight."""

    def __init__(self, model: nn.Module, guide: nn.Module | None) -> None:
        super().__init__()
        self.model, self.guide, self.elbo = model, guide, ELBO()

    def forward(self, batch: Any) -> Tensor:
        guide = no_guide if self.guide is None else self.guide
        return self.elbo.differentiable_loss(self.model, guide, batch)


class Feed(NamedTuple):
    """A stage's data, as lists of documents. The model's `collate` makes batches of them."""

    epoch: Callable[[int], Sequence[Any]]  # from a seed
    valid: Sequence[Any]
    typical_tokens: float  # in a batch, on average


class SVIStage:
    """kl_names: the metric's name for each site's KL.

    rates: the peak learning rate of each parameter that trains.
    within: a context in which the model is called.
    """

    def __init__(
        self,
        name: str,
        model: Any,
        guide: nn.Module | None,
        feed: Feed,
        kl_names: dict[str, str],
        kl_weights: KLWeights,
        rates: Mapping[nn.Parameter, float],
        options: Training,
        steps: int | None = None,
        within: Callable[[], AbstractContextManager[object]] = nullcontext,
        weight_decay: float = WEIGHT_DECAY,
    ) -> None:
        self.name, self.steps, self.within = name, steps, within
        self.model, self.feed, self.options = model, feed, options
        self.kl_names, self.kl_weights = kl_names, kl_weights
        self.steps_per_epoch = len(feed.epoch(0))
        self.precision = pick_precision(options.precision, model.device)
        self.objective = Objective(model, guide)
        self.optimiser = FusedAdamW(_rate_groups(self.objective, rates), weight_decay)
        self.svi = SVI(model, guide, self.optimiser, self._loss, self._loss_and_grads)
        self._betas: dict[str, float] = {}
        self._checked = False

    def batches(self, start: int) -> Iterator[Any]:
        first, done = divmod(start, self.steps_per_epoch)
        for number in count(first):
            groups = self.feed.epoch(derive_seed(self.options.seed, "epoch", number))
            yield from map(self.model.collate, groups[done if number == first else 0 :])

    def schedule(self, progress: float) -> None:
        rise = 0.1 + progress / _RATE_WARMUP
        self.optimiser.scale_rates(min(1.0, rise, (1 - progress) / (1 - _RATE_WARMUP)))
        self._betas = self.kl_weights.betas(progress)
        # One number where it can be, since that also covers a guide's auxiliary sites.
        alike = set(self._betas.values())
        self.objective.elbo.beta = alike.pop() if len(alike) == 1 else self._betas

    def step(self, batch: Any) -> dict[str, float]:
        with (
            pyro.get_param_store().scope(),  # the user's store is neither read nor changed
            pyro.validation_enabled(not self._checked),  # shapes and sites need checking once
            allow_precision(self.precision),
            in_mode(self.objective, training=True),
            self.within(),
        ):
            self.svi.step(batch)
        self._checked = True
        metrics = _averages(self._totals(batch))
        self.kl_weights.observe({site: metrics[name] for site, name in self.kl_names.items()})
        return metrics | {
            name.replace("kl_", "beta_"): self._betas[site] for site, name in self.kl_names.items()
        }

    @torch.no_grad()
    def validate(self) -> dict[str, float] | None:
        if not self.feed.valid:
            return None
        totals: Counter[str] = Counter()
        with (
            seeded(self.options.seed, self.model.device),  # the same noise, so that steps compare
            pyro.get_param_store().scope(),
            allow_precision(self.precision),
            in_mode(self.objective, training=False),
            self.within(),
        ):
            for batch in map(self.model.collate, self.feed.valid):
                self.objective(batch)
                totals.update(self._totals(batch))
        metrics = _averages(totals)
        kl = sum(metrics[name] for name in self.kl_names.values())
        extra = (self.kl_weights.cost(kl) - kl) * metrics["documents"] / metrics["tokens"]
        return metrics | {"score": metrics["loss"] + extra}

    def state_dict(self) -> dict[str, Tensor]:
        return self.optimiser.state_dict() | prefixed("kl_weights", self.kl_weights.state_dict())

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.optimiser.load_state_dict(state)
        self.kl_weights.load_state_dict(under("kl_weights", state))

    def _loss(self, model: Any, guide: Any, batch: Any) -> Tensor:
        # Over a constant, not this batch's count, which would make short documents weigh more.
        return self.objective(batch) / self.feed.typical_tokens

    def _loss_and_grads(self, model: Any, guide: Any, batch: Any) -> Tensor:
        loss = self._loss(model, guide, batch)
        for name, total in self._totals(batch).items():
            if not math.isfinite(total):
                raise FloatingPointError(f"The {name} is {total}")
        loss.backward()
        return loss

    def _totals(self, batch: Any) -> dict[str, float]:
        terms = self.objective.elbo.terms
        assert terms is not None
        kl = {
            self.kl_names.get(site, f"kl_{site}"): each.sum().item()
            for site, each in terms.kl.items()
        }
        sizes = {"documents": len(batch), "tokens": batch.token_count}
        return {**sizes, **kl, "reconstruction": terms.reconstruction.sum().item()}


def _averages(totals: dict[str, Any]) -> dict[str, float]:
    """`loss` is the true negative ELBO in nats a token; its terms are in nats a document."""
    sizes = {name: totals[name] for name in ("documents", "tokens")}
    terms = {name: total for name, total in totals.items() if name not in sizes}
    kl = sum(total for name, total in terms.items() if name != "reconstruction")
    loss = (kl - terms["reconstruction"]) / sizes["tokens"]
    return {"loss": loss, **{name: terms[name] / sizes["documents"] for name in terms}, **sizes}


def _rate_groups(
    networks: nn.Module, rates: Mapping[nn.Parameter, float]
) -> list[tuple[dict[str, nn.Parameter], float]]:
    groups: dict[float, dict[str, nn.Parameter]] = defaultdict(dict)
    for name, parameter in networks.named_parameters():
        if parameter.requires_grad and parameter in rates:
            groups[rates[parameter]][name] = parameter
    return [(named, rate) for rate, named in groups.items()]
