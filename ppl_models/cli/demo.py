"""`ppl-models demo`"""

import tempfile
import textwrap
import warnings
from pathlib import Path
from typing import Any

import torch

from ppl_models import analysis
from ppl_models.analysis.contrast import contrast_of, groups_of
from ppl_models.cli.demo_corpus import python_docs
from ppl_models.cli.origins import build_pair
from ppl_models.cli.printing import printable, records, table
from ppl_models.data.corpus import Corpus
from ppl_models.data.files import OutputFile
from ppl_models.hardware import pick_device
from ppl_models.run.config import settings_of
from ppl_models.run.fit import fit
from ppl_models.run.registry import installed_class
from ppl_models.run.run import Run
from ppl_models.run.scores import in_words
from ppl_models.seeding import seeded

_TOPICS = 12
_CONTRASTED = ("sklearn", "scipy")
_STUDIED, _SCORED, _REPORTED, _DECODED = 4000, 16, 200, 12  # documents
_SETTINGS = {"rate": 30, "batch_size": 8, "valid_size": 16}  # the paragraphs are short
_SAMPLING: dict[str, Any] = {"top_k": 20, "temperature": 0.7, "guards": True, "max_length": 60}
_SOURCES = (
    "Connect the socket to the server at this host and port. If it times out, close it.",
    "Draw the tick labels of the axis in this color and font, and put a legend below the figure.",
    "Train a classifier on these samples and features, and score it by cross-validation.",
)


def run(given: dict[str, Any]) -> dict[str, Any]:
    model_class = installed_class("model", "ht-hvae")
    options = settings_of(model_class).training.pick(_SETTINGS | given)
    device, seed = pick_device(options.device), options.seed
    page = OutputFile(given["report"], overwrite=False).path if "report" in given else None
    corpus = python_docs()
    train, test = corpus.split(0.97, 0.03)
    print(f"{len(corpus):,} paragraphs of docstrings; {len(test)} are held out.")
    with seeded(seed, torch.device("cpu")):
        model, guide = build_pair(model_class, given | {"freeze_embeddings": True}, train)
    print("Training HT-HVAE: first its latents alone, then with the decoder.")
    with warnings.catch_warnings():  # the rate is a means here, and the report gives the KL
        warnings.filterwarnings("ignore", "The KL on validation data")
        trained = fit(model, guide, train, out=given.get("out"), **options.model_dump())
    print("Finding the topics, and generating texts.")
    found = _topics(trained, corpus.sample(_STUDIED, 0), seed) | _steered(trained, seed)
    print("Scoring held-out paragraphs under HT-HVAE, then under the untrained decoder.")
    scored = test.sample(_SCORED, 0)
    plain, _ = build_pair(installed_class("model", "lm"), given, train)
    scores, untrained = trained.evaluate(scored, seed=seed), Run(plain.to(device)).evaluate(scored)
    print("Writing the report.")
    page = page or (trained.folder or Path(tempfile.mkdtemp(prefix="ppl-models-"))) / "report.html"
    studied = test.sample(_REPORTED, 0)
    return {
        "verdicts": analysis.report(
            trained, studied, page, topics=_TOPICS // 2, decoded=_DECODED, seed=seed
        ),
        "report": str(page),
        **scores.to_dict(),
        "untrained_perplexity": untrained.perplexity,
        "against": scores.versus(untrained),
        **found,
    }


def _topics(trained: Run, corpus: Corpus, seed: int) -> dict[str, Any]:
    topics = analysis.topics(trained, corpus, _TOPICS, seed=seed)
    contrast = contrast_of(topics, groups_of(topics.texts, "package", *_CONTRASTED), None)
    return {"topics": records(topics.table), "contrast": records(contrast.table)}


def _steered(trained: Run, seed: int) -> dict[str, Any]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*had not ended")  # only their beginnings are shown
        steered = trained.generate(like=_SOURCES, seed=seed, **_SAMPLING)
        texts = trained.generate(2, seed=seed, **_SAMPLING)
    pairs = zip(_SOURCES, steered, strict=True)
    return {"texts": texts, "steered": [{"source": a, "text": b} for a, b in pairs]}


def show(result: dict[str, Any]) -> str:
    n, against = result["documents"], result["against"]
    topics = (f"{e['share']:6.0%}  {', '.join(e['words'][:7])}" for e in result["topics"])
    ordered = sorted(result["contrast"], key=lambda each: -each["difference"])
    differences = {
        f"  {', '.join(each['words'][:3])}": _difference(each)
        for each in (*ordered[:2], *ordered[-2:])
    }
    steered = (
        f"{_wrapped('given', each['source'])}\n{_wrapped('wrote', each['text'])}"
        for each in result["steered"]
    )
    error = result["log_likelihood_se"] / n
    likelihood = {
        "  log p(x)": f"{result['log_likelihood'] / n:.1f} nats a paragraph, with a Monte Carlo "
        f"error of {error:.1f}",
        "  perplexity": f"{result['perplexity']:.1f}, or {against['ratio']:.2f} times the "
        f"untrained decoder's ({in_words(against['interval'], '.2f')})",
    }
    parts = [
        "The topics that its latents found, with no labels:\n" + "\n".join(topics),
        f"Their shares in {' against '.join(_CONTRASTED)}:\n{table(differences)}",
        "Texts from a given text's latents. The decoder sees none of its words:\n"
        + "\n\n".join(steered),
        f"HT-HVAE's likelihood on {n} held-out paragraphs, by annealing:\n{table(likelihood)}",
        f"The report, with a map of the held-out paragraphs, is in {result['report']}",
    ]
    return printable("\n" + "\n\n".join(parts))


def _difference(topic: dict[str, Any]) -> str:
    interval = in_words([100 * topic["low"], 100 * topic["high"]], "+.0f")
    return f"{topic['share_a']:3.0%} against {topic['share_b']:3.0%}  ({interval} points)"


def _wrapped(label: str, text: str) -> str:
    first, rest = f"  [{label}] ", " " * 10
    return textwrap.fill(
        text or "...",
        100,
        initial_indent=first,
        subsequent_indent=rest,
        max_lines=2,
        placeholder=" ...",
    )
