"""Small models: a whole step on examples/prodlda.py, by `fit` and by stock `SVI`, and annealing."""

import itertools
import runpy
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
import pyro
import torch
from probes import first_texts, timed
from pyro.distributions import Normal, Poisson
from sides import MS, SECONDS

import ppl_models as ppl

EXAMPLE = Path(__file__).parents[2] / "examples" / "prodlda.py"
BATCH_SIZE, WARM_UP, STEPS = 32, 5, 60  # the last is for each of the preset's steps


def by_fit(args: Namespace) -> dict[str, float]:
    model, guide, corpus = _set_up(args)
    ends: list[float] = []
    settings = {"batch_size": BATCH_SIZE, "valid_size": 0, "device": "cpu", "progress": False}
    steps, note = WARM_UP + STEPS * args.steps, lambda _: ends.append(time.perf_counter())
    ppl.fit(model, guide, corpus, steps=steps, callbacks=[note], **settings)
    return _figures(ends)


def by_svi(args: Namespace) -> dict[str, float]:
    model, guide, corpus = _set_up(args)

    def registered(name: str, module: Any) -> Any:
        return lambda batch: pyro.module(name, module)(batch)

    pair = registered("model", model), registered("guide", guide)
    svi = pyro.infer.SVI(*pair, pyro.optim.Adam({"lr": 1e-2}), pyro.infer.TraceMeanField_ELBO())
    order = itertools.cycle(np.random.default_rng(args.seed).permutation(len(corpus)).tolist())
    ends = []
    for _ in range(WARM_UP + STEPS * args.steps):
        svi.step(model.collate([corpus[at] for at in itertools.islice(order, BATCH_SIZE)]))
        ends.append(time.perf_counter())
    return _figures(ends)


class Counts(torch.nn.Module):
    """Twelve Poisson counts from four Gaussian latents. With `is_guide`, it samples the prior."""

    def __init__(self, is_guide: bool = False) -> None:
        super().__init__()
        self.is_guide, self.log_rates = is_guide, torch.nn.Linear(4, 12)

    def collate(self, documents: list[torch.Tensor]) -> torch.Tensor:
        return torch.stack(documents)

    def forward(self, x: torch.Tensor) -> None:
        with pyro.plate("documents", len(x)):
            z = pyro.sample("z", Normal(torch.zeros(4), 1.0).to_event(1))
            if not self.is_guide:
                pyro.sample("x", Poisson(self.log_rates(z).exp()).to_event(1), obs=x)


def annealing(args: Namespace) -> dict[str, float]:
    torch.manual_seed(args.seed)
    run = ppl.Run(model := Counts(), Counts(is_guide=True))
    with torch.no_grad():
        latents = torch.randn(max(args.corpus // 100, 1), 4)
        documents = list(torch.poisson(model.log_rates(latents).exp()))
    run.evaluate(documents[:1], estimator="ais", progress=False)
    return {
        SECONDS: timed(args, lambda: run.evaluate(documents, estimator="ais", progress=False))[1]
    }


def _set_up(args: Namespace) -> tuple[Any, Any, ppl.Corpus]:
    example, corpus = runpy.run_path(str(EXAMPLE)), ppl.Corpus(first_texts(args, args.corpus // 4))
    model = example["ProdLDA"](**example["ProdLDA"].options_from(corpus))
    for document in corpus:  # the model keeps each one's counts
        model.token_count(document)
    return model, example["Guide"](model), corpus


def _figures(ends: list[float]) -> dict[str, float]:
    return {MS: 1000 * float(np.diff(ends[WARM_UP - 1 :]).mean())}
