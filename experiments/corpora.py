"""The corpora that several experiments read."""

import numpy as np

import ppl_models as ppl
from experiments.study import Study, kept

DISTILGPT2 = "distilbert/distilgpt2"


def abstracts(study: Study, part: str) -> ppl.Corpus:
    """Those of 150 to 300 GPT-2 tokens, as in the HT-HVAE paper."""
    corpus = ppl.Corpus.read(study.data / f"arxiv/{part}.jsonl.gz").take(_in_range(study, part))
    return shuffled(corpus) if part == "test" else corpus


@kept
def _in_range(study: Study, part: str) -> list[int]:
    corpus = ppl.Corpus.read(study.data / f"arxiv/{part}.jsonl.gz")
    lengths = {"min_tokens": study.sized(150, trial=1), "max_tokens": 300}
    rows = {each.row for each in ppl.LM(DISTILGPT2).keep(corpus, **lengths)}
    return [at for at, each in enumerate(corpus) if each.row in rows]


def sentences(study: Study, name: str) -> tuple[ppl.Corpus, ppl.Corpus, ppl.Corpus]:
    """Training, validation and test. Test sentences that training has too are left out."""
    train, test = (ppl.Corpus.read(study.data / name / f"{part}.txt") for part in ("train", "test"))
    seen = {text.lower() for text in train.texts}
    test = ppl.Corpus(each for each in test if each.text.lower() not in seen)
    train, valid = train.split(0.95, 0.05)
    return shuffled(train), shuffled(valid), shuffled(test)


def shuffled(corpus: ppl.Corpus) -> ppl.Corpus:
    """A file's neighbours are often alike, and an experiment may take the first few."""
    return corpus.take(np.random.default_rng(0).permutation(len(corpus)))
