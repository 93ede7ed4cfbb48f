"""The fine-tuning of Deep NoRBERT at layer 1, and transformers' Trainer on the plain BERT."""

from argparse import Namespace
from typing import Any

import torch
import transformers
from steps import Steps, text_groups
from torch import Tensor

import ppl_models as ppl
from ppl_models.models.norbert.batch import MaskedGroup


def trainer(args: Namespace, frozen: bool = True, by_length: bool = False) -> dict[str, float]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.encoder)
    model = transformers.AutoModelForMaskedLM.from_pretrained(args.encoder, dtype=torch.float32)
    if frozen:
        for part in (model.base_model.embeddings, model.base_model.encoder.layer[0].attention):
            part.requires_grad_(False)
    groups = [
        [{"input_ids": ids} for ids in tokenizer(texts).input_ids]
        for texts in text_groups(args, tokenizer, by_length)
    ]
    collate = transformers.DataCollatorForLanguageModeling(tokenizer)
    steps = Steps(args, groups, collate, lambda batch: _sizes(batch["attention_mask"]))
    return steps.by_trainer(model)


def ours(args: Namespace) -> dict[str, float]:
    model: Any = ppl.NoRBERT(args.encoder, layer=1)
    texts = text_groups(args, model.tokenizer.backend, by_length=True)
    groups = [MaskedGroup(model.keep(each), "bert", 0) for each in texts]
    steps = Steps(args, groups, model.collate, lambda batch: _sizes(batch.attention_mask))
    return steps.by_fit(model, None, texts[0], first_steps=0, gmvae_steps=1)


def _sizes(mask: Tensor) -> tuple[int, int, int]:
    return int(mask.sum()) - 2 * len(mask), int(mask.sum()), mask.numel()
