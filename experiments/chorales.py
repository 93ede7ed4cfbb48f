"""Pyro's own deep Markov model, unchanged, trained and scored through `ppl.from_pyro`."""

import gzip
import json
import runpy
import sys
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import MagicMock

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence

import ppl_models as ppl
from experiments.study import Rows, Study, kept

LOWEST_PITCH, KEYS = 21, 88
SIZES = {"z_dim": 16, "emission_dim": 100, "transition_dim": 64, "rnn_dim": 200}


def deep_markov_model(study: Study) -> Rows:
    model, guide = pair(study)
    run, test, rows = ppl.load(trained(study), model=model, guide=guide), read(study, "test"), []
    # Annealing is slow on this model, and takes chorales of one length together.
    few = [piece for piece in test if len(piece) in study.sized((41, 48), trial=(2,))]
    for pieces in (test, few):
        by_guide = run.evaluate(pieces, particles=32).per_document.elbo
        rows.append(_row("the ELBO", by_guide, pieces))
        sampled = run.evaluate(pieces, particles=500).per_document.log_likelihood
        rows.append(_row("importance sampling, 500 particles", sampled, pieces))
    annealed = run.evaluate(few, estimator="ais").per_document.log_likelihood
    return [*rows, _row("annealing", annealed, few)]


@kept
def trained(study: Study) -> Path:
    torch.manual_seed(0)
    return study.fit(
        "deep Markov model",
        *pair(study),
        read(study, "train"),
        valid=read(study, "valid"),
        batch_size=20,
        learning_rate=1e-3,
        # Its own script also raises the KL's weight from 0.2.
        objective=ppl.ELBO(beta=lambda step: min(0.2 + step / 1500, 1.0)),
        epochs=study.sized(200, trial=1, paper=5000),
    )


def pair(study: Study) -> tuple[Any, Any]:
    sys.modules.setdefault("pyro.contrib.examples.util", MagicMock())  # it needs torchvision
    example = runpy.run_path(str(study.data / "pyro/dmm.py"))
    dmm = example["DMM"](**SIZES)
    # From even odds, the guide's ReLU RNN overflows in its haste to say that most keys are silent.
    shares = torch.cat(read(study, "train")).mean(0)
    dmm.emitter.lin_hidden_to_input.bias.data = shares.logit(1e-4)
    return ppl.from_pyro(dmm.model, dmm.guide, collate=partial(collate, example["poly"]))


def collate(poly: ModuleType, pieces: list[Tensor]) -> tuple[Any, ...]:
    """The four arguments of its model and its guide."""
    rolls, lengths = pad_sequence(pieces, batch_first=True), torch.tensor([*map(len, pieces)])
    backwards = poly.reverse_sequences(rolls, lengths)
    packed = pack_padded_sequence(backwards, lengths, batch_first=True, enforce_sorted=False)
    return rolls, packed, poly.get_mini_batch_mask(rolls, lengths), lengths


def read(study: Study, part: str) -> list[Tensor]:
    """Each chorale is [steps, keys]."""

    def keys(pitches: list[int]) -> Tensor:
        return torch.isin(torch.arange(KEYS) + LOWEST_PITCH, torch.tensor(pitches)).float()

    with gzip.open(study.data / "jsb/chorales.json.gz") as file:
        return [torch.stack([*map(keys, piece)]) for piece in json.load(file)[part]]


def _row(name: str, log_p: pd.Series, pieces: list[Tensor]) -> dict[str, str]:
    steps = np.array([*map(len, pieces)])
    rate = log_p.sum() / steps.sum()
    error = (log_p - rate * steps).sem() / steps.mean()  # over chorales
    return {
        "estimate": name,
        "chorales": str(len(steps)),
        "nats a step": f"{rate:.3f} ± {error:.3f}",
    }
