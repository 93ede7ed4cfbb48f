"""Does the chain know a coherent text? And how well does z_t predict a field of the data?

    python experiments/coherence.py TEST LM RUN [RUN ...] --by category

Each judge scores a text, a copy with its sentences shuffled, and a copy in which one sentence is
from another text: never the first, which has no context. Texts of under four sentences, and copies
that split into other sentences than they were made of, are left out.
"""

import argparse
import random
import runpy
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy.stats import spearmanr

import ppl_models as ppl
from ppl_models import analysis
from ppl_models.allocator import keep_freed_memory
from ppl_models.analysis.sampling import Mean
from ppl_models.cli.printing import markdown

Text = list[str]  # its sentences


class Trial(NamedTuple):
    original: Text
    shuffled: Text
    planted: Text
    place: int


class Judge(NamedTuple):
    coherence: Callable[[list[Text]], np.ndarray]
    oddness: Callable[[list[Text]], list[np.ndarray]]  # of each sentence


def joined(texts: list[Text]) -> ppl.Corpus:
    return ppl.Corpus([" ".join(text) for text in texts])


def trials(model: ppl.LM, corpus: ppl.Corpus, count: int) -> list[Trial]:
    texts, chance, made = model.collate(corpus).sentences, random.Random(0), []
    for text, other in zip(texts, texts[len(texts) // 2 :] + texts, strict=False):
        if len(text) < 4:
            continue
        shuffled, place = chance.sample(text, len(text)), chance.randrange(1, len(text))
        planted = [*text[:place], chance.choice(other), *text[place + 1 :]]
        versions = [text, shuffled, planted]
        if text not in versions[1:] and model.collate(joined(versions)).sentences == versions:
            made.append(Trial(*versions, place))
    return made[:count]


def chain(run: ppl.Run, column: str) -> Judge:
    def oddness(texts: list[Text]) -> list[np.ndarray]:
        table = analysis.surprise(run, joined(texts)).sentences
        return [own.to_numpy() for _, own in table[column].groupby(level=0)]

    return Judge(lambda texts: np.array([-each.mean() for each in oddness(texts)]), oddness)


def language_model(model: ppl.LM) -> Judge:
    """A sentence is odd if its context does little to predict it, token for token."""

    @torch.no_grad()
    def losses(text: Text) -> list[torch.Tensor]:
        batch = model.collate(joined([text]))
        each = -model.likelihood(batch).token_log_probs(batch.tokens)[0]
        return list(each.split([*map(len, batch.sentence_tokens), 1]))  # with end-of-text

    def oddness(text: Text) -> np.ndarray:
        alone = [torch.cat(losses([sentence])[:-1]).mean() for sentence in text]
        gains = np.array([float(a - b.mean()) for a, b in zip(alone, losses(text), strict=False)])
        return -gains

    return Judge(
        lambda texts: np.array([-torch.cat(losses(text)).mean().item() for text in texts]),
        lambda texts: [oddness(text) for text in texts],
    )


def cosines(embed: Callable[[Text], np.ndarray]) -> Judge:
    """Coherence is the mean cosine of neighbours. A sentence is odd if it is far from the rest."""

    def each(texts: list[Text]) -> list[np.ndarray]:
        return [embed(text) @ embed(text).T for text in texts]

    return Judge(
        lambda texts: np.array([matrix.diagonal(1).mean() for matrix in each(texts)]),
        lambda texts: [-matrix.mean(1) for matrix in each(texts)],
    )


def percent(hits: np.ndarray) -> str:
    return "{:.0%} ± {:.0%}".format(*Mean.of(hits))


def print_coherence(judges: dict[str, Judge], made: list[Trial]) -> None:
    original, shuffled, planted, places = map(list, zip(*made, strict=True))
    lengths = [len(text) for text in original]
    print(f"{len(made)} texts. By chance, {np.mean(1 / (np.array(lengths) - 1)):.0%} are found.\n")
    header, rows = (
        ["judge", "outscores its shuffle", "planted one found", "correlation with length"],
        [],
    )
    for name, judge in judges.items():
        scores = judge.coherence(original)
        wins = (1 + np.sign(scores - judge.coherence(shuffled))) / 2
        found = np.equal([1 + each[1:].argmax() for each in judge.oddness(planted)], places)
        rank = spearmanr(scores, lengths).statistic
        rows.append([name, percent(wins), percent(found), f"{rank:.2f}"])
    print(markdown(header, rows), end="")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("test")
    parser.add_argument("lm")
    parser.add_argument("runs", nargs="+", type=Path, help="that take no title")
    parser.add_argument("--by", help="a field to predict, from all the texts")
    parser.add_argument("--limit", type=int, default=200)
    parser.add_argument("--embedder", default="sentence-transformers/all-MiniLM-L6-v2")
    args = parser.parse_args()
    keep_freed_memory()
    lm, runs = ppl.load(args.lm).model, {run.name: ppl.load(run) for run in args.runs}
    corpus = lm.keep(ppl.Corpus.read(args.test))
    steering = runpy.run_path(str(Path(__file__).with_name("steering.py")))
    judges = {
        f"{name}, {column}": chain(run, column)
        for name, run in runs.items()
        for column in ("surprise", "cross_entropy")
    }
    judges["lm"] = language_model(lm)
    judges["sentence embeddings"] = cosines(steering["sentence_embeddings"](args.embedder))
    print_coherence(judges, trials(lm, corpus[: 2 * args.limit], args.limit))
    for name, run in runs.items():
        posterior = run.posterior(corpus, draws=4)
        print(f"\n{name}\n{analysis.dependence(posterior)}")
        if args.by:
            print(analysis.probe(posterior, args.by))


if __name__ == "__main__":
    main()
