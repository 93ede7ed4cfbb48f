"""transformers' Trainer on the plain decoder, and what Pyro adds to a step of HT-HVAE.

All sides draw from the same documents, with one batch size and precision and no dropout.
"""

from argparse import Namespace
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from steps import Steps, text_groups
from torch import Tensor, nn

import ppl_models as ppl
from ppl_models.guides import MeanField
from ppl_models.infer.precision import computing_in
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
    return Steps(args, groups, collate, sizes).by_trainer(model)


def ours(args: Namespace) -> dict[str, float]:
    model, guide, steps = _set_up(args)
    with model.scored_by(NOTHING):
        return steps.by_fit(model, guide, steps.groups[0], topic_steps=0, skip_check=True)


def without_pyro(args: Namespace) -> dict[str, float]:
    model, guide, steps = _set_up(args)
    weights = [*nn.ModuleList([model, guide]).to(args.device).parameters()]
    optimiser = torch.optim.AdamW(weights, 1e-4, fused=True)
    for _ in range(steps.count):
        with computing_in(getattr(torch, args.precision), nn.ModuleList([model, guide])):
            loss = plain_loss(model, guide, steps.collate(), NOTHING)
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
    plans = model.planner(z_t, z)
    given = Given(*pad(model.likelihood(batch, plans).prompts, batch.device), batch.counts)
    return kl - decoder.token_log_probs(batch.tokens, plans, given).sum()


def _kl(loc: Tensor, scale: Tensor, prior_loc: Any, prior_scale: Any) -> Tensor:
    ratio = scale / prior_scale
    return (ratio**2 + ((loc - prior_loc) / prior_scale) ** 2 - 1) / 2 - ratio.log()


def _set_up(args: Namespace) -> tuple[Any, Any, Steps]:
    args.steps *= BARE_STEPS
    model = ppl.HTHVAE(args.decoder)
    groups = [*map(model.keep, text_groups(args, model.decoder.lm.tokenizer, by_length=True))]
    steps = Steps(args, groups, model.collate, lambda batch: [batch.token_count] * 3)
    return model, MeanField(model), steps
