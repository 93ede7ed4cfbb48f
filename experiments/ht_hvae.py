"""HT-HVAE beside the plain decoder, the paper's own networks, and the paper's baselines."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

import ppl_models as ppl
from experiments import measures, ngrams
from experiments.corpora import DISTILGPT2, abstracts, sentences
from experiments.measures import mean_and_error, perplexity, perplexity_ratio, share, source_first
from experiments.study import Rows, Study, kept
from ppl_models.guides import DocumentGuide, Iterative, MeanField

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
PRESETS = {"ours": "topics", "the paper's": "paper"}
GUIDES = {
    "ours": lambda model: Iterative(model, encoder="evidence", encoder_width=256),
    "the paper's": lambda model: MeanField(model, encoder="scratch", encoder_width=128),
}


def default(study: Study) -> Rows:
    """The two commands `train lm` and `train ht-hvae`, with nothing set but their budget."""
    count, length = study.sized((100, 300), trial=(2, 4))
    plain, ours = (with_defaults(study, name) for name in ("LM", "HTHVAE"))
    baseline, scores = scored(study, plain, count), scored(study, ours, count)
    texts = written(study, ours, study.sized(128, trial=4), length, True)
    return [
        {"model": "the plain decoder", **_likelihood_cells(baseline)},
        {
            "model": "HT-HVAE",
            **_likelihood_cells(scores),
            **_latent_cells(scores, baseline),
            "source-first": _source_first(study, texts),
        },
    ]


def networks(study: Study) -> Rows:
    """Each pair of generative networks and guide, to see which half of the paper's falls short."""
    count, plain = study.sized(12, trial=2, paper=3000), plain_decoder(study)
    baseline, mixed = scored(study, plain, count), with_ngrams(study, count)
    rows = [
        {"model": "the plain decoder", "guide": "", "perplexity": f"{perplexity(baseline):.1f}"},
        {
            "model": "the same, with n-grams",
            "perplexity": f"{perplexity(mixed):.1f}",
            "over the plain decoder's": perplexity_ratio(mixed, baseline),
        },
    ]
    for model in PRESETS:
        for guide in GUIDES:
            folder = trained(study, model, guide, None)
            scores = scored(study, folder, count)
            rows.append(
                {
                    "model": model,
                    "guide": guide,
                    "perplexity": f"{perplexity(scores):.1f}",
                    **_latent_cells(scores, baseline),
                    "source-first": _source_first(study, _some_texts(study, folder, True)),
                }
            )
    return rows


def likelihood(study: Study) -> Rows:
    """How much of log p(x) each estimator misses, and how much annealing itself may miss."""
    run = ppl.load(trained(study, "ours", "ours", None))
    test = abstracts(study, "test")[: study.sized(16, trial=2, paper=3000)]
    annealed = run.evaluate(test).per_document
    laplace = ppl.Run(run.model, ppl.guides.Laplace(run.model))
    few, many = (run.evaluate(test, estimator="is", particles=n).per_document for n in (32, 1024))
    estimates = {
        "the ELBO of `Iterative`": annealed.elbo,
        "the ELBO of `Laplace`": laplace.evaluate(test, estimator="is").per_document.elbo,
        "importance sampling, 32 particles": few.log_likelihood,
        "importance sampling, 1,024 particles": many.log_likelihood,
        "annealing with another seed": run.evaluate(test, seed=1).per_document.log_likelihood,
    }
    gaps = {name: each - annealed.log_likelihood for name, each in estimates.items()}
    bounds = ppl.analysis.bracket(run, test[: study.sized(8, trial=2)]).per_document
    gaps["the upper bound, on simulated documents"] = bounds.upper - bounds.lower
    return [
        {
            "estimate": name,
            "minus annealing's": mean_and_error(gap, ".2f"),
            "for the furthest document": f"{max(gap, key=abs):.2f}",
        }
        for name, gap in gaps.items()
    ]


def steering(study: Study) -> Rows:
    """What a higher rate buys and costs, and what the guards against loops do."""
    count, rows = study.sized(12, trial=2, paper=3000), []
    baseline = scored(study, plain_decoder(study), count)
    for name, rate, guards in [
        ("the defaults", None, True),
        ("the same with no guards", None, False),
        ("`--rate 140`", 140, True),
    ]:
        folder = trained(study, "ours", "ours", rate)
        texts = _some_texts(study, folder, guards)
        repeats = [*map(measures.repeated_trigrams, texts)]
        rows.append(
            {
                "run": name,
                **(_latent_cells(scored(study, folder, count), baseline) if guards else {}),
                "source-first": _source_first(study, texts),
                "repeated trigrams in the worst text": f"{max(repeats):.0%}",
            }
        )
    return rows


def baselines(study: Study) -> Rows:
    """The paper's baselines on sentences, for which they were made."""
    _, valid, test = sentences(study, "snli")
    found = {name: on_sentences(study, name) for name in ("LM", "Optimus", "HVAE", "ARAE")}
    rows = []
    for name, (scores, hits, samples) in found.items():
        row = {"model": f"`{name}`"}
        if scores is not None:
            row["perplexity"] = f"{perplexity(scores):.1f}"
        if scores is not None and hits is not None:
            row["over the plain decoder's"] = perplexity_ratio(scores, found["LM"][0])
            row["KL"] = f"{scores.filter(like='kl_').sum(axis=1).mean():.1f}"
        if hits is not None:
            row["source-first"] = share(hits)
        rows.append(row | _bleu_cells(samples, test))
    return [*rows, {"model": "real sentences", **_bleu_cells(valid.texts[: len(samples)], test)}]


@kept
def with_defaults(study: Study, name: str) -> Path:
    torch.manual_seed(0)
    model = getattr(ppl, name)(SMOLLM2)
    guide = Iterative(model) if name == "HTHVAE" else None
    train, valid = abstracts(study, "train"), abstracts(study, "valid")
    steps = study.sized(200, trial=1)
    return study.fit(name, model, guide, train, valid=valid, steps=steps, batch_size=4)


@kept
def plain_decoder(study: Study) -> Path:
    model = ppl.LM(_decoder(study))
    return study.fit("plain", model, None, abstracts(study, "train"), **_budget(study))


@kept
def trained(study: Study, networks: str, guide: str, rate: float | None) -> Path:
    torch.manual_seed(0)
    model = ppl.HTHVAE(_decoder(study), preset=PRESETS[networks])
    settings = _budget(study) | {"topic_steps": study.sized(600, trial=2, paper=5000), "rate": rate}
    name, train = f"{networks} with {guide}, rate {rate}", abstracts(study, "train")
    return study.fit(name, model, GUIDES[guide](model), train, **settings)


@kept
def scored(study: Study, folder: Path, count: int) -> pd.DataFrame:
    """A row for each test document. With latents, its log p(x) is by annealing."""
    return ppl.load(folder).evaluate(abstracts(study, "test")[:count]).per_document


@kept
def written(study: Study, folder: Path, count: int, length: int, guards: bool) -> list[str]:
    sources = abstracts(study, "test")[:count]
    return ppl.load(folder).generate(like=sources, seed=0, max_length=length, guards=guards)


@kept
def with_ngrams(study: Study, count: int) -> pd.DataFrame:
    """The first stage reads the whole corpus. These n-grams give the plain decoder that too."""
    model = ppl.load(plain_decoder(study), device="cpu").model
    train = model.keep(abstracts(study, "train"))
    rows = [model.collate([each]).tokens[0].numpy() for each in train]
    counted = ngrams.KneserNey(rows, model.decoder.vocabulary, end=rows[0][-1])

    @torch.no_grad()
    def probabilities(document: Any) -> np.ndarray:
        batch = model.collate([document])
        own = model.likelihood(batch).token_log_probs(batch.tokens)[0].double().exp()
        return ngrams.components(counted, batch.tokens[0].numpy(), own.numpy())

    valid = abstracts(study, "valid")[: study.sized(16, trial=2, paper=500)]
    weights = ngrams.mixing_weights(np.hstack([*map(probabilities, valid)]))
    mixed = [weights @ probabilities(each) for each in abstracts(study, "test")[:count]]
    table = scored(study, plain_decoder(study), count)
    return table.assign(log_likelihood=[np.log(each).sum() for each in mixed])


@kept
def on_sentences(study: Study, name: str) -> tuple[pd.DataFrame | None, np.ndarray | None, list]:
    """Its scores if it has a likelihood, its source-first if it has latents, and its samples."""
    train, _, test = sentences(study, "snli")
    torch.manual_seed(0)
    model = getattr(ppl, name)(_decoder(study))
    guide = DocumentGuide(model) if name in ("Optimus", "HVAE") else None
    budget = study.sized({"minutes": 2.5}, trial={"steps": 1}, paper={"epochs": 3})
    run = ppl.load(study.fit(f"{name} on SNLI", model, guide, train, **budget))
    scores = hits = None
    if name != "ARAE":
        particles = None if guide is None else 16
        scores = run.evaluate(test[: study.sized(64, trial=2)], particles=particles).per_document
    if name != "LM":
        texts = run.generate(like=test[: study.sized(320, trial=4)], seed=0, max_length=30)
        hits = source_first(texts, test.texts)
    return scores, hits, run.generate(study.sized(200, trial=4), seed=0, max_length=30)


def _decoder(study: Study) -> str:
    return study.sized(DISTILGPT2, trial=DISTILGPT2, paper="openai-community/gpt2")


def _budget(study: Study) -> dict[str, int]:
    cpu, paper = {"steps": 40, "batch_size": 4, "valid_size": 0}, {"epochs": 3, "batch_size": 16}
    return study.sized(cpu, trial=cpu | {"steps": 1}, paper=paper)


def _some_texts(study: Study, folder: Path, guards: bool) -> list[str]:
    count, length = study.sized((96, 80), trial=(4, 4), paper=(1024, 300))
    return written(study, folder, count, length, guards)


def _source_first(study: Study, texts: list[str]) -> str:
    return share(source_first(texts, abstracts(study, "test").texts))


def _bleu_cells(texts: list[str], references: ppl.Corpus) -> dict[str, str]:
    found = ppl.bleu(texts, references)
    return {"BLEU-3": f"{found['bleu_3']:.2f}", "self-BLEU-3": f"{found['self_bleu_3']:.2f}"}


def _likelihood_cells(scores: pd.DataFrame) -> dict[str, str]:
    bits = -scores.log_likelihood.sum() / np.log(2) / scores.bytes.sum()
    return {"perplexity": f"{perplexity(scores):.1f}", "bits per byte": f"{bits:.3f}"}


def _latent_cells(scores: pd.DataFrame, baseline: pd.DataFrame) -> dict[str, str]:
    return {
        "over the plain decoder's": perplexity_ratio(scores, baseline),
        "KL": f"{(scores.kl_global + scores.kl_local).mean():.1f}",
        "guide's gap": mean_and_error(scores.log_likelihood - scores.elbo),
    }
