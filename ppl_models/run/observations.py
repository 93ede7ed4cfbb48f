"""What a model makes of a posterior's draws: each document's likelihood, and replicas of it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from pyro import poutine
from torch import Tensor

from ppl_models.data.items import digest_of
from ppl_models.errors import warn
from ppl_models.infer.families import families_of
from ppl_models.infer.float64 import has_decoder
from ppl_models.infer.masks import has_mask, mask_of
from ppl_models.infer.mode import collated, device_of, evaluating
from ppl_models.infer.terms import as_scored, log_probs, score
from ppl_models.infer.traces import Sites, batch_shape_of, documents_plate, is_factor, run_sites
from ppl_models.protocol import Model
from ppl_models.run.posterior import Latent, Observations
from ppl_models.run.summaries import Drawn, Own, collected, of_document
from ppl_models.seeding import derive_seed, seeded


def observations_for(
    model: Model, kept: Any, documents: Sequence[Own], corpus: dict[str, Drawn], seed: int
) -> "_Replay | None":
    """What computes them when they are wanted. A decoder's text cannot be drawn as a site is."""
    with evaluating(model, None, 0):
        if has_decoder(run_sites(model, collated(model, kept[:1], device_of(model)))):
            return None
    draws = [
        {k: each.latent.draws for k, each in (own.sites | corpus).items()} for own in documents
    ]
    return _Replay(model, kept, draws, seed, _fingerprint(model))


def _fingerprint(model: Any) -> int:
    return digest_of([weight.sum() for weight in model.parameters()])


@dataclass(frozen=True)
class _Replay:
    model: Model
    kept: Any
    draws: list[dict[str, Tensor]]  # for each document, by site, with any masked elements
    seed: int
    fingerprint: int  # of the weights that the draws belong to

    @torch.no_grad()
    def __call__(self) -> Observations | None:
        if _fingerprint(self.model) != self.fingerprint:
            warn(
                "The model's weights have changed since this posterior was drawn, so it gives no "
                "likelihood and no predictive draws. Draw it again."
            )
            return None
        with evaluating(self.model, None, None):
            observed, replicas, log_p = zip(*map(self._of, self.kept, self.draws), strict=True)
        families = families_of(dict.fromkeys((name for own in log_p for name in own), ()))
        likelihood: dict[str, Tensor] = {}
        for at, own in enumerate(log_p):
            for name, values in own.items():
                total = likelihood.setdefault(families[name], torch.zeros(len(values), len(log_p)))
                total[:, at] += values
        return Observations(_draws(observed), _draws(replicas), likelihood)

    def _of(self, document: Any, draws: dict[str, Tensor]) -> tuple[Own, Own, dict[str, Tensor]]:
        """Its observed values, their replicas, and their log-densities, with the draws in front."""
        model, device = self.model, device_of(self.model)
        with seeded(derive_seed(self.seed, "replicas", digest_of(document)), device):
            batch = collated(model, [document], device)
            sites = run_sites(model, batch)
            plate, count = documents_plate(sites), len(next(iter(draws.values())))
            shapes = {k: s["value"].shape for k, s in sites.items() if not s["is_observed"]}
            givens = [
                {name: draws[name][at].reshape(shape).to(device) for name, shape in shapes.items()}
                for at in range(count)
            ]
            observed = [name for name in as_scored(sites, plate) if name not in shapes]

            def runs(program: Any) -> list[Sites]:
                each = (
                    as_scored(run_sites(program, batch, given=given), plate) for given in givens
                )
                return [{name: run[name] for name in observed} for run in each]

            seen, replicas = runs(model), []
            with suppress(NotImplementedError):  # a distribution may have no sampler
                replicas = runs(poutine.uncondition(model))
        log_p = [log_probs(score(run)) for run in seen]
        stacked = {name: torch.cat([each[name] for each in log_p]).cpu() for name in observed}
        return _values(seen[:1], plate), _values(replicas, plate), stacked


def _draws(documents: Sequence[Own]) -> dict[str, Any]:
    return {name: latent.draws for name, latent in collected(documents)[0].items()}


def _values(runs: list[Sites], plate: Any) -> Own:
    drawn = {}
    for name, site in runs[0].items() if runs else ():
        if not is_factor(site):
            shape = batch_shape_of(site) + site["fn"].event_shape
            values = torch.stack([run[name]["value"].expand(shape) for run in runs])
            mask = mask_of(site) if has_mask(site) else None
            drawn[name] = Drawn(Latent(values[0], values[0], values), mask, site)
    return Own(of_document(drawn, plate, 0, len(runs)), [])
