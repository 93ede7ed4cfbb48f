"""HT-HVAE's whole step, guide included, and transformers' Trainer on the plain decoder.

All sides draw from the same documents, with one batch size and precision and no dropout.
"""

from argparse import Namespace
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from steps import Steps, text_groups
from targets import GFLOPS, SPEED
from torch import Tensor, nn

import ppl_models as ppl
from ppl_models.guides import MeanField
from ppl_models.infer.mode import computing_in
from ppl_models.text.batch import Batch, pad
from ppl_models.text.decoders.base import Given

BARE_STEPS = 40  # for each whole one, since they are short
# In the decoder's place, it costs nothing.
NOTHING: Any = SimpleNamespace(token_log_probs=lambda _, plans, __: -plans.square().mean(1))


def trainer(args: Namespace, by_length: bool = False) -> dict[str, float]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.decoder)
    tokenizer.pad_token = tokenizer.eos_token
    config = transformers.AutoConfig.from_pretrained(args.decoder)
    config.update({name: 0.0 for name in config.to_dict() if name.endswith(("pdrop", "dropout"))})
    model = transformers.AutoModelForCausalLM.from_pretrained(
        args.decoder, config=config, dtype=torch.float32
    )

    def rows(texts: list[str]) -> list[dict[str, list[int]]]:
        every = tokenizer(texts, add_special_tokens=False).input_ids
        return [
            {"input_ids": [tokenizer.bos_token_id, *ids, tokenizer.eos_token_id]} for ids in every
        ]

    def collate(group: list[Any]) -> dict[str, Tensor]:
        batch = tokenizer.pad(group, return_tensors="pt")
        return {**batch, "labels": batch.input_ids.masked_fill(batch.attention_mask == 0, -100)}

    def sizes(batch: dict[str, Tensor]) -> tuple[int, int, int]:
        mask = batch["attention_mask"]
        return int(mask.sum()) - len(mask), int(mask.sum()), mask.numel()

    groups = [*map(rows, text_groups(args, tokenizer, by_length))]
    return with_operations(Steps(args, groups, collate, sizes).by_trainer(model), model)


def ours(args: Namespace, frozen: bool = False, bare: bool = False) -> dict[str, float]:
    model, guide, steps = _set_up(args, bare, freeze_embeddings=frozen)
    with model.scored_by(NOTHING) if bare else nullcontext():
        # Without the cheap first stage, which would flatter it.
        figures = steps.by_fit(model, guide, steps.groups[0], topic_steps=0, skip_check=bare)
    return figures if bare or frozen else with_operations(figures, model.decoder.lm.network)


def without_pyro(args: Namespace, bare: bool = False) -> dict[str, float]:
    model, guide, steps = _set_up(args, bare)
    weights = [*nn.ModuleList([model, guide]).to(args.device).parameters()]
    optimiser = torch.optim.AdamW(weights, 1e-4, fused=True)
    for _ in range(steps.count):
        with computing_in(getattr(torch, args.precision), nn.ModuleList([model, guide])):
            loss = plain_loss(model, guide, steps.collate(), NOTHING if bare else model.decoder)
        loss.backward()
        nn.utils.clip_grad_norm_(weights, 1.0)
        optimiser.step()
        optimiser.zero_grad()
        loss.item()
        steps.end()
    return steps.figures()


def plain_loss(model: Any, guide: Any, batch: Batch, decoder: Any) -> Tensor:
    """The negative ELBO of eq. 12, from the same networks, with no site, trace or distribution."""
    sentences, document = guide.encoder(batch)
    q_t, q = guide.global_head(document), guide.local_head(sentences)
    z_t, z = (loc + scale * torch.randn_like(loc) for loc, scale in (q_t, q))
    previous = nn.functional.pad(z[:, :-1], (0, 0, 1, 0))
    p = model.transition.head(torch.cat([previous, z_t[:, None].expand(-1, z.shape[1], -1)], -1))
    kl = _kl(*q_t, 0, 1).sum() + (_kl(*q, *p) * batch.sentence_mask[..., None]).sum()
    given = Given(*pad(model.likelihood(batch).prompts, batch.device), batch.counts)
    plans = model.planner(z_t, z)
    return kl - decoder.token_log_probs(batch.tokens, plans, given).sum()


def with_operations(figures: dict[str, float], network: Any) -> dict[str, float]:
    """Six for each text token and weight of the decoder's matrices. Nothing else is counted."""
    layers = (part for part in network.modules() if not isinstance(part, nn.Embedding))
    weights = sum(w.numel() for part in layers for w in part.parameters(False) if w.dim() == 2)
    return figures | {GFLOPS: 6 * weights * figures[SPEED] / 1e9}


def _kl(loc: Tensor, scale: Tensor, prior_loc: Any, prior_scale: Any) -> Tensor:
    ratio = scale / prior_scale
    return (ratio**2 + ((loc - prior_loc) / prior_scale) ** 2 - 1) / 2 - ratio.log()


def _set_up(args: Namespace, bare: bool, **options: Any) -> tuple[Any, Any, Steps]:
    def sizes(batch: Batch) -> tuple[int, int, int]:
        markers = sum(len(encoding.token_breaks) for encoding in batch.encodings)
        return batch.token_count, batch.token_count + markers, batch.tokens.numel()

    args.steps *= BARE_STEPS if bare else 1
    model = ppl.HTHVAE(args.decoder, **options)
    groups = [*map(model.keep, text_groups(args, model.decoder.lm.tokenizer, by_length=True))]
    return model, MeanField(model), Steps(args, groups, model.collate, sizes)
