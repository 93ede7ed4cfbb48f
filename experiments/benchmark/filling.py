"""The fine-tuning of Deep NoRBERT at layer 1, and transformers' Trainer on the plain BERT."""

from argparse import Namespace
from typing import Any

import torch
import transformers
from steps import Steps, training_texts
from torch import Tensor

import ppl_models as ppl

MOST_TOKENS = 500


def trainer(args: Namespace, frozen: bool = False) -> dict[str, float]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.encoder)
    model = transformers.AutoModelForMaskedLM.from_pretrained(args.encoder, dtype=torch.float32)
    if frozen:
        for part in (model.base_model.embeddings, model.base_model.encoder.layer[0].attention):
            part.requires_grad_(False)
    texts, longest = (
        [{"input_ids": ids} for ids in tokenizer(each).input_ids]
        for each in training_texts(args, tokenizer, MOST_TOKENS)
    )
    collate = transformers.DataCollatorForLanguageModeling(tokenizer)
    steps = Steps(args, collate, lambda batch: _sizes(batch["attention_mask"]), longest)
    return steps.by_trainer(model, texts)


def ours(args: Namespace) -> dict[str, float]:
    model: Any = ppl.NoRBERT(args.encoder, layer=1)
    texts, longest = map(model.keep, training_texts(args, model.tokenizer.backend, MOST_TOKENS))
    group = (longest, "bert", 0)
    steps = Steps(args, model.collate, lambda batch: _sizes(batch.attention_mask), group)
    return steps.by_fit(model, None, texts, first_steps=0, gmvae_steps=1, gmvae_documents=16)


def _sizes(mask: Tensor) -> tuple[int, int, int]:
    return int(mask.sum()) - 2 * len(mask), int(mask.sum()), mask.numel()
