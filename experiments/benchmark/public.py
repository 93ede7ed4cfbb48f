"""Work that is measured through public names alone, so that an earlier version can do it too.

The files that it needs are kept beside --out.
"""

import io
import json
import random
import re
import warnings
from argparse import Namespace
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import transformers
from probes import first_texts, peak, timed
from sides import MS, SECONDS, SPEED
from steps import Steps, text_groups

import ppl_models as ppl
from ppl_models import guides
from ppl_models.cli.main import main

SOURCES = 5000  # documents, whose sentences are dealt out anew
FIRST_STEPS, WARM_UP = 20, 5  # the first is for each of the preset's steps


def default_pair(decoder: Any) -> tuple[Any, Any]:
    model = ppl.HTHVAE(decoder)
    newest = next(name for name in ("Iterative", "TopDown", "MeanField") if hasattr(guides, name))
    return model, getattr(guides, newest)(model)


def decoder_stage(args: Namespace) -> dict[str, float]:
    """Without the cheap first stage, which would flatter it."""

    def sizes(batch: Any) -> tuple[int, int, int]:
        markers = sum(len(encoding.token_breaks) for encoding in batch.encodings)
        return batch.token_count, batch.token_count + markers, batch.tokens.numel()

    model, guide = default_pair(args.decoder)
    groups = [*map(model.keep, text_groups(args, model.decoder.lm.tokenizer, by_length=True))]
    return Steps(args, groups, model.collate, sizes).by_fit(model, guide, groups[0], topic_steps=0)


def first_stage(args: Namespace) -> dict[str, float]:
    texts, steps = first_texts(args, args.corpus // 2), WARM_UP + FIRST_STEPS * args.steps
    settings = {name: getattr(args, name) for name in ("precision", "device", "seed")}
    settings |= {"topic_steps": steps, "steps": 0, "valid_size": 0, "progress": False}
    timed_steps = ppl.fit(*default_pair(args.decoder), texts, **settings).history[WARM_UP:]
    tokens, seconds = (sum(each[key] for each in timed_steps) for key in ("tokens", "seconds"))
    return {SPEED: tokens / seconds, MS: 1000 * seconds / len(timed_steps)}


def likelihood(args: Namespace, **options: Any) -> dict[str, float]:
    """Of the default pair after a short first stage, so that its latents matter."""
    if not (folder := args.out.with_suffix(f".started-{args.is_before}")).exists():
        settings = {"topic_steps": 2 * FIRST_STEPS * args.steps, "steps": 0, "valid_size": 0}
        texts = first_texts(args, args.corpus // 10)
        ppl.fit(*default_pair(args.decoder), texts, out=folder, progress=False, **settings)
    run, (first, *texts) = (
        ppl.load(folder, device=args.device),
        first_texts(args, 1 + 2 * args.scored),
    )
    with warnings.catch_warnings(action="ignore"):
        run.evaluate([first[:40]], estimator="is", particles=1, progress=False)
        return {SECONDS: timed(args, lambda: run.evaluate(texts, progress=False, **options))[1]}


def prepare(args: Namespace, times: int) -> dict[str, float]:
    out = args.out.with_suffix(".h5")
    words = ["prepare", _corpus(args, times), "--decoder", args.decoder, "--out", out]
    figures = _command(args, *words)
    out.unlink()
    return figures


def limit(args: Namespace, times: int) -> dict[str, float]:
    words = [_tiny_run(args), _corpus(args, times), "--limit", 1, "--estimator", "is"]
    return _command(args, "evaluate", *words, "--particles", 2)


def posterior(args: Namespace) -> dict[str, float]:
    run, texts = ppl.load(_tiny_run(args), device="cpu"), first_texts(args, args.corpus // 4)
    return {SECONDS: timed(args, lambda: run.posterior(texts))[1], **peak("cpu")}


def analyze(args: Namespace) -> dict[str, float]:
    chance, data = random.Random(0), args.out.with_suffix(".long.txt")
    sentences = min(330, args.corpus // 3)
    texts = (" ".join(chance.choices(["Yes.", "No.", "Why?"], k=sentences)) for _ in range(8))
    data.write_text("\n".join(texts), encoding="utf-8")
    page = args.out.with_suffix(".html")
    return _command(args, "analyze", _tiny_run(args), data, "--out", page, "--overwrite")


def _command(args: Namespace, *words: object) -> dict[str, float]:
    with redirect_stdout(io.StringIO()):
        code, seconds = timed(args, lambda: main([*map(str, words)]))
    assert code == 0
    return {SECONDS: seconds, **peak("cpu")}


def _tiny_run(args: Namespace) -> Path:
    """The default model over a decoder of one narrow layer. Each version saves its own."""
    decoder, run = (args.out.with_suffix(f".{n}") for n in ("decoder", f"run-{args.is_before}"))
    if not run.exists():
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.decoder)
        sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "vocab_size": len(tokenizer)}
        transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).save_pretrained(decoder)
        tokenizer.save_pretrained(decoder)
        ppl.Run(*default_pair(decoder)).save(run)
    return run


def _corpus(args: Namespace, times: int) -> Path:
    if not (file := args.out.with_suffix(f".{times * args.corpus}.jsonl")).exists():
        documents = [re.split(r"(?<=\.) (?=[A-Z])", text) for text in first_texts(args, SOURCES)]
        sentences, chance = [each for own in documents for each in own], random.Random(0)
        with file.open("w", encoding="utf-8") as lines:
            for _ in range(times * args.corpus):
                text = " ".join(chance.choices(sentences, k=len(chance.choice(documents))))
                print(json.dumps({"text": text}), file=lines)
    return file
