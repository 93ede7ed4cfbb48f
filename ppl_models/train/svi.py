"""The stage that trains a model and its guide with Pyro's SVI."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import Any

import pyro
import torch
from pyro.infer import SVI
from torch import Tensor, nn

from ppl_models.hardware import pick_precision
from ppl_models.infer.elbo import ELBO
from ppl_models.infer.mode import in_mode
from ppl_models.infer.terms import no_guide
from ppl_models.nets.precision import allow_precision
from ppl_models.nets.pretrained import Pretrained
from ppl_models.seeding import derive_seed, seeded
from ppl_models.train.optimiser import FusedAdamW
from ppl_models.train.options import Training

_RATE_WARMUP = 0.05  # the share of the budget in which the learning rates rise


class Objective(nn.Module):
    """The loss of a batch, as one module that holds every weight."""

    def __init__(self, model: nn.Module, guide: nn.Module | None) -> None:
        super().__init__()
        self.model, self.guide, self.elbo = model, guide, ELBO()

    def forward(self, batch: Any) -> Tensor:
        guide = no_guide if self.guide is None else self.guide
        return self.elbo.differentiable_loss(self.model, guide, batch)


class SVIStage:
    """epoch: a seed -> the documents of each batch. The model's `collate` makes batches of them.

    kl_names: the metric's name for each site's KL. typical_tokens: in a batch, on average.
    """

    name = "svi"
    steps: int | None = None

    def __init__(
        self,
        model: Any,
        guide: nn.Module | None,
        epoch: Callable[[int], Sequence[Any]],
        valid: Sequence[Any],
        kl_names: dict[str, str],
        typical_tokens: float,
        options: Training,
    ) -> None:
        self.model, self.epoch, self.valid = model, epoch, valid
        self.kl_names, self.typical_tokens, self.options = kl_names, typical_tokens, options
        self.steps_per_epoch = len(epoch(0))
        self.precision = pick_precision(options.precision, model.device)
        self.objective = Objective(model, guide)
        self.optimiser = FusedAdamW(_rate_groups(self.objective, options))
        self.svi = SVI(model, guide, self.optimiser, self._loss, self._loss_and_grads)
        self._checked = False

    def batches(self, start: int) -> Iterator[Any]:
        first, done = divmod(start, self.steps_per_epoch)
        for number in count(first):
            groups = self.epoch(derive_seed(self.options.seed, "epoch", number))
            yield from map(self.model.collate, groups[done if number == first else 0 :])

    def schedule(self, progress: float) -> None:
        rise = 0.1 + progress / _RATE_WARMUP
        self.optimiser.scale_rates(min(1.0, rise, (1 - progress) / (1 - _RATE_WARMUP)))
        warmup = self.options.kl_warmup
        self.objective.elbo.beta = min(1.0, progress / warmup) if warmup else 1.0

    def step(self, batch: Any) -> dict[str, float]:
        with (
            pyro.get_param_store().scope(),  # the user's store is neither read nor changed
            pyro.validation_enabled(not self._checked),  # shapes and sites need checking once
            allow_precision(self.precision),
            in_mode(self.objective, training=True),
        ):
            self.svi.step(batch)
        self._checked = True
        beta = {"beta": self.objective.elbo.beta} if self.kl_names else {}
        return _averages(self._totals(batch)) | beta

    @torch.no_grad()
    def validate(self) -> dict[str, float] | None:
        if not self.valid:
            return None
        totals: Counter[str] = Counter()
        with (
            seeded(self.options.seed, self.model.device),  # the same noise, so that steps compare
            pyro.get_param_store().scope(),
            allow_precision(self.precision),
            in_mode(self.objective, training=False),
        ):
            for batch in map(self.model.collate, self.valid):
                self.objective(batch)
                totals.update(self._totals(batch))
        return _averages(totals)

    def state_dict(self) -> dict[str, Tensor]:
        return self.optimiser.state_dict()

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.optimiser.load_state_dict(state)

    def _loss(self, model: Any, guide: Any, batch: Any) -> Tensor:
        # Over a constant, not this batch's count, which would make short documents weigh more.
        return self.objective(batch) / self.typical_tokens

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
    networks: nn.Module, options: Training
) -> list[tuple[dict[str, nn.Parameter], float]]:
    parts = [part for part in networks.modules() if isinstance(part, Pretrained)]
    pretrained = {parameter for part in parts for parameter in part.parameters()}
    named = {name: each for name, each in networks.named_parameters() if each.requires_grad}
    return [
        ({n: each for n, each in named.items() if each in pretrained}, options.learning_rate),
        (
            {n: each for n, each in named.items() if each not in pretrained},
            options.new_learning_rate,
        ),
    ]
