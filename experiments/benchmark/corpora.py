"""`prepare`, and the start of training, on corpora of two sizes. They are kept beside --out."""

import json
import random
from argparse import Namespace
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from probes import first_texts, peak, timed
from targets import SECONDS

import ppl_models as ppl
from ppl_models.cli import prepare as command
from ppl_models.data.sentences import sentence_breaks
from ppl_models.guides import MeanField

SOURCES = 5000  # documents, whose sentences are dealt out anew


class FirstStep(Exception):
    """It ends `fit` there."""


def prepare(args: Namespace, times: int) -> dict[str, float]:
    prepared = _prepared(args, times)
    _write(args, texts := prepared.with_suffix(".jsonl"), times * args.corpus)
    given = {"data": texts, "out": prepared, "overwrite": True, "decoder": args.decoder}
    _, seconds = timed(args, lambda: command.run(given))
    texts.unlink()
    return {SECONDS: seconds, **peak("cpu")}


def start(args: Namespace, times: int) -> dict[str, float]:
    """It ends before the decoder's optimiser exists, whose memory would hide the corpus's."""

    def stop(_: object) -> None:
        raise FirstStep

    def train() -> None:
        with suppress(FirstStep):
            corpus = ppl.Corpus.read(_prepared(args, times))
            ppl.fit(model, guide, corpus, callbacks=[stop], device=args.device, progress=False)

    guide = MeanField(model := ppl.HTHVAE(args.decoder))
    return {SECONDS: timed(args, train)[1], **peak("cpu")}


def _prepared(args: Namespace, times: int) -> Path:
    return args.out.with_suffix(f".{times * args.corpus}.h5")


def _write(args: Namespace, file: Path, count: int) -> None:
    documents = [
        [
            text[start:end].strip()
            for start, end in pairwise([0, *sentence_breaks(text, "sentencex"), None])
        ]
        for text in first_texts(args, SOURCES)
    ]
    sentences, chance = [each for document in documents for each in document], random.Random(0)
    with file.open("w") as lines:
        for _ in range(count):
            text = " ".join(chance.choices(sentences, k=len(chance.choice(documents))))
            print(json.dumps({"text": text}), file=lines)
