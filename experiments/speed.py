"""A step of HT-HVAE by `ppl.fit`, beside transformers' `Trainer` on the plain decoder.

Each side takes one epoch over the same abstracts, in float32 and with no dropout, in a process of
its own. The sides take turns, so that a drift in the machine's speed affects them alike.
"""

import multiprocessing
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers

import ppl_models as ppl
from experiments.corpora import DISTILGPT2, abstracts
from experiments.study import Rows, Study, kept

BATCH = 4
OURS, STOCK, TUNED = "HT-HVAE by `ppl.fit`", "`Trainer` as it comes", "`Trainer`, tuned"
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "-1"}  # as `fit` sets it


def training(study: Study) -> Rows:
    repeats = range(study.sized(3, trial=1))
    turns = [[timed(study, side, repeat) for side in (OURS, STOCK, TUNED)] for repeat in repeats]
    speeds, memories = np.transpose(turns)  # each is [sides, repeats]

    def spread(values: np.ndarray, style: str) -> str:
        return f"{np.median(values):{style}} ({min(values):{style}} to {max(values):{style}})"

    return [
        {
            "side": side,
            "tokens a second": spread(speed, ".0f"),
            "ours over this": "" if side == OURS else spread(speeds[0] / speed, ".2f"),
            "peak memory, GB": spread(memory, ".1f"),
        }
        for side, speed, memory in zip((OURS, STOCK, TUNED), speeds, memories, strict=True)
    ]


@kept
def timed(study: Study, side: str, repeat: int) -> tuple[float, float]:
    steps = 1 + study.sized(20, trial=1)
    texts = abstracts(study, "test").texts[: BATCH * steps]
    with (
        mock.patch.dict(os.environ, ALLOCATOR if side == TUNED else {}),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
    ):
        return process.submit(measured, side, texts, repeat).result()


def measured(side: str, texts: list[str], seed: int) -> tuple[float, float]:
    """Tokens a second after the first step, which only warms up, and the peak memory in GB."""
    ends, tokens = by_fit(texts, seed) if side == OURS else by_trainer(texts, seed, side == TUNED)
    kilobytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return sum(tokens[1:]) / (ends[-1] - ends[0]), kilobytes * 1024 / 1e9


def by_fit(texts: list[str], seed: int) -> tuple[list[float], list[int]]:
    """When each step ended, and its tokens. It has no first stage, which would flatter us."""
    ends, tokens = [], []

    def after(record: dict[str, Any]) -> None:
        ends.append(time.perf_counter())
        tokens.append(record["tokens"])

    model = ppl.HTHVAE(DISTILGPT2)
    settings = {"topic_steps": 0, "valid_size": 0, "precision": "float32", "seed": seed}
    guide = ppl.guides.Iterative(model)
    ppl.fit(model, guide, texts, batch_size=BATCH, callbacks=[after], progress=False, **settings)
    return ends, tokens


def by_trainer(texts: list[str], seed: int, by_length: bool) -> tuple[list[float], list[int]]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(DISTILGPT2)
    end = tokenizer.pad_token_id = tokenizer.eos_token_id
    rows = [{"input_ids": [end, *ids, end]} for ids in tokenizer(texts).input_ids]
    no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    model = transformers.AutoModelForCausalLM.from_pretrained(DISTILGPT2, **no_dropout)
    ends, tokens, clock = [], [], transformers.TrainerCallback()
    clock.on_step_end = lambda *_, **__: ends.append(time.perf_counter())

    def collate(group: list[dict[str, list[int]]]) -> dict[str, torch.Tensor]:
        batch = tokenizer.pad(group, return_tensors="pt")
        tokens.append(int(batch.attention_mask.sum()) - len(group))  # the first is only given
        return {**batch, "labels": batch.input_ids.masked_fill(batch.attention_mask == 0, -100)}

    with tempfile.TemporaryDirectory() as folder:
        options = transformers.TrainingArguments(
            folder,
            num_train_epochs=1,
            per_device_train_batch_size=BATCH,
            train_sampling_strategy="group_by_length" if by_length else "random",
            seed=seed,
            save_strategy="no",
            disable_tqdm=True,
        )
        transformers.Trainer(model, options, collate, rows, callbacks=[clock]).train()
    return ends, tokens
