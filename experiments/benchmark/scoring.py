"""Importance sampling, in float32. Pyro's class is given the same model and guide."""

import warnings
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import torch
from probes import first_texts, peak, timed
from pyro.infer import Importance
from sides import SPEED

import ppl_models as ppl
from ppl_models.guides import MeanField


def ours(args: Namespace, particles: int = 32) -> dict[str, float]:
    def score(run: ppl.Run, texts: ppl.Corpus, particles: int) -> None:
        with warnings.catch_warnings(action="ignore", category=ppl.LooseWarning):
            run.evaluate(texts, estimator="is", particles=particles, progress=False)

    return _measure(args, score, particles)


def pyros(args: Namespace) -> dict[str, float]:
    @torch.no_grad()  # or its traces would hold every particle's activations
    def score(run: ppl.Run, texts: ppl.Corpus, particles: int) -> None:
        for document in texts:
            batch = run.model.collate([document])
            Importance(run.model, run.guide, particles).run(batch).get_log_normalizer().item()

    return _measure(args, score, 32)


def _measure(args: Namespace, score: Callable[..., Any], particles: int) -> dict[str, float]:
    """A token counts once for each particle."""
    model = ppl.HTHVAE(args.decoder).to(args.device).eval()
    run, texts = ppl.Run(model, MeanField(model).eval()), model.keep(first_texts(args, args.scored))
    score(run, texts[:1], 2)
    _, seconds = timed(args, lambda: score(run, texts, particles))
    return {SPEED: particles * model.collate(texts).token_count / seconds, **peak(args.device)}
