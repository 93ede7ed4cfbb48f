"""Texts drawn in one batch from the start token, with a top-k of 50."""

import warnings
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import torch
import transformers
from probes import peak, timed
from sides import LENGTH, SPEED

import ppl_models as ppl


def ours(args: Namespace, **options: str) -> dict[str, float]:
    run = ppl.Run(ppl.HTHVAE(args.decoder).to(args.device).eval())

    def write(length: int) -> list[str]:
        with warnings.catch_warnings(action="ignore"):  # of the texts that reach the limit
            sizes = {"max_length": length, "batch_size": args.texts}
            return run.generate(args.texts, top_k=50, **sizes, **options)

    return _measure(args, write, run.model.decoder.lm.tokenizer)


def theirs(args: Namespace) -> dict[str, float]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.decoder)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.decoder, dtype=torch.float32)
    start = torch.full([args.texts, 1], tokenizer.bos_token_id, device=args.device)
    options = {"attention_mask": torch.ones_like(start), "pad_token_id": tokenizer.eos_token_id}

    def write(length: int) -> list[str]:
        ids = model.generate(start, max_new_tokens=length, do_sample=True, top_k=50, **options)
        return tokenizer.batch_decode(ids, skip_special_tokens=True)

    model.to(args.device)
    return _measure(args, write, tokenizer)


def _measure(
    args: Namespace, write: Callable[[int], list[str]], tokenizer: Any
) -> dict[str, float]:
    """The tokens of the texts as a user gets them: no markers, and no padding after an end."""
    torch.manual_seed(args.seed)
    write(2)
    texts, seconds = timed(args, lambda: write(args.length))
    tokens = sum(map(len, tokenizer(texts, add_special_tokens=False).input_ids))
    return {SPEED: tokens / seconds, LENGTH: tokens / len(texts), **peak(args.device)}
