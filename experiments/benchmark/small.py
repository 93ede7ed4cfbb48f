"""A whole step on examples/prodlda.py, with its batching: `fit` beside Pyro's stock `SVI`."""

import itertools
import runpy
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
import pyro
from probes import first_texts
from sides import MS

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


def _set_up(args: Namespace) -> tuple[Any, Any, ppl.Corpus]:
    example, corpus = runpy.run_path(str(EXAMPLE)), ppl.Corpus(first_texts(args, args.corpus // 4))
    model = example["ProdLDA"](**example["ProdLDA"].options_from(corpus))
    for document in corpus:  # the model keeps each one's counts
        model.token_count(document)
    return model, example["Guide"](model), corpus


def _figures(ends: list[float]) -> dict[str, float]:
    return {MS: 1000 * float(np.diff(ends[WARM_UP - 1 :]).mean())}
