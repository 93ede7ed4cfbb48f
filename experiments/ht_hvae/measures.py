"""What is measured of a trained run. Each result is plain JSON."""

from typing import Any

import pandas as pd
import torch
from mixing import Mixture
from plan import Preset
from sklearn.feature_extraction.text import TfidfVectorizer

import ppl_models as ppl

_STOPS = 5  # texts along an interpolation
_SHOWN = 2
_GROUPS = 8  # of the jackknife


def likelihood(run: ppl.Run, test: ppl.Corpus, preset: Preset, refine: int = 0) -> dict[str, Any]:
    options = {"estimator": "is", "particles": preset.particles, "refine": refine}  # eq. 21
    scores = run.evaluate(test[: preset.tested], **options)
    columns = ["tokens", "log_likelihood", "elbo", "kl_global", "kl_local", "ess"]
    return scores.per_document[columns].round(3).to_dict("list")


def mixed(run: ppl.Run, parts: list[ppl.Corpus], preset: Preset, refine: int) -> dict[str, Any]:
    train, valid, test = parts
    mixture = Mixture(run.model, train)
    torch.manual_seed(0)
    mixture.fit(run.guide, valid[: preset.validated])
    with run.model.scored_by(mixture):
        scores = likelihood(run, test, preset, refine)
    return {"weights": mixture.weights.round(4).tolist(), **scores}


def writing(run: ppl.Run, test: ppl.Corpus, preset: Preset) -> list[dict[str, Any]]:
    """BLEU at each temperature, with no top-k, so that the temperature acts alone."""
    found, references = [], test[preset.written :]  # the others stand for held-out text
    for temperature in preset.temperatures:
        options = {"temperature": temperature, "top_k": 0, "max_length": preset.max_length}
        texts = run.generate(preset.written, seed=0, **options)
        found.append({"temperature": temperature, **bleu(texts, references), "first": texts[0]})
    return found


def bleu(texts: list[str], references: ppl.Corpus) -> dict[str, Any]:
    """With standard errors by a jackknife, since the texts' self-BLEUs depend on each other."""
    groups = min(_GROUPS, len(texts))
    without = pd.DataFrame(
        ppl.bleu([text for i, text in enumerate(texts) if i % groups != left_out], references)
        for left_out in range(groups)
    )
    errors = without.std(ddof=0) * (groups - 1) ** 0.5
    return {**ppl.bleu(texts, references), "errors": errors.round(4).to_dict()}


def interpolation(run: ppl.Run, test: ppl.Corpus, preset: Preset) -> dict[str, Any]:
    """`leanings`: at each stop between two documents, the cosine to the end less the start's."""
    vectors, options = _tf_idf(test), {"n": _STOPS, "max_length": preset.max_length}
    leanings = []
    for pair in range(preset.pairs):
        ends = test[2 * pair : 2 * pair + 2]
        cosines = (
            vectors(run.interpolate(*ends, seed=pair, **options)) @ vectors(ends.texts).T
        ).toarray()
        leanings.append((cosines[:, 1] - cosines[:, 0]).round(4).tolist())
    return {"leanings": leanings, "texts": run.interpolate(seed=0, **options)}


def titles(run: ppl.Run, test: ppl.Corpus, preset: Preset) -> dict[str, Any]:
    """`first` is whether a text is nearer to its title's own document than to the others'."""
    sources, vectors = test[: preset.titles], _tf_idf(test)
    given = [each.title for each in sources]
    texts = run.generate(len(given), title=given, seed=0, top_k=50, max_length=preset.max_length)
    cosines = (vectors(texts) @ vectors(sources.texts).T).toarray()
    first = (cosines >= cosines.diagonal()[:, None]).sum(1) == 1
    return {"first": first.tolist(), "titles": given[:_SHOWN], "texts": texts[:_SHOWN]}


def _tf_idf(corpus: ppl.Corpus) -> Any:
    return TfidfVectorizer(sublinear_tf=True, stop_words="english").fit(corpus.texts).transform
