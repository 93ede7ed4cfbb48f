"""The decoder with its states held: a stand-in for the likelihood that needs no more passes.

The plan reaches the words mostly through a linear term in the logits. With the states as one pass
left them, each sentence is therefore a softmax regression on its plan, and nearly quadratic in it.
What the plan does to the states, if it enters them at all, is kept to first order.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.nn.functional import pad

from ppl_models.infer.ais.stand_in import AdaptiveStandIn, Quadratic
from ppl_models.infer.terms import TEXT
from ppl_models.infer.traces import Program, Site, run_sites
from ppl_models.text.decoders.base import Given, count_before
from ppl_models.text.decoders.cross_entropy import CHUNK_LOGITS
from ppl_models.text.decoders.planned import Decoder
from ppl_models.text.decoders.predictions import Predictions

_EXPANDED_AT = 6  # draws, over which the gradient and the Fisher matrix are averaged


class _Sentence(NamedTuple):
    """At plan g, a word has the logits log_probs + gate table (g - plan), over the table's rows."""

    plan: Tensor  # [width]
    log_probs: Tensor  # [words, rows]
    gate: Tensor  # [words, 1]
    gradient: Tensor  # the text's true one, in the `_inputs` of `plan`

    def expansion(self, table: Tensor, plans: Tensor) -> tuple[Tensor, Tensor]:
        """The gradient and the Fisher matrix, averaged over `plans` [draws, width]."""
        gate, count = self.gate, len(plans)
        mass, means = torch.zeros_like(table[:, 0]), []
        for tilt in (plans - self.plan) @ table.T:
            probs = torch.addcmul(self.log_probs, gate, tilt).softmax(-1)
            mass += gate[:, 0].square() @ probs
            means.append(gate * (probs @ table))
        expected = torch.cat(means)
        fisher = (table.T @ (mass[:, None] * table) - expected.T @ expected) / count
        change = gate[:, 0] @ self.log_probs.exp() @ table - expected.sum(0) / count
        return self.gradient + pad(change, (0, len(self.gradient) - len(change))), fisher


class HeldStates(AdaptiveStandIn):
    """`model`, with a `Quadratic` of the plans at its site "tokens". It is a Pyro program."""

    def __init__(self, model: Program, batch: Any, latents: Mapping[str, Tensor]) -> None:
        self.model = model
        likelihood, plans = self._plans(batch, latents)
        self.decoder = decoder = likelihood.decoder
        table, rows = decoder.plan_table()
        self.table = table - table.mean(0)  # softmax ignores that, and the Fisher matrix is exacter
        if likelihood.takes_one_pass:
            held = likelihood.held()
            self.documents = [[*_predicted(e, self.table, held.gate)] for e in held.documents]
        else:
            centres = _inputs(decoder, plans).mean(0)
            each = zip(batch.tokens, likelihood.prompts, centres, strict=True)
            self.documents = [[*_held(decoder, rows, len(table), *one)] for one in each]
        self._expand(plans)

    def __call__(self, batch: Any) -> None:
        with _Swapped(self.decoder, self.centre, self.gradient, self.fisher):
            self.model(batch)

    def adapt(self, batch: Any, latents: Mapping[str, Tensor]) -> None:
        self._expand(self._plans(batch, latents)[1])

    def _plans(self, batch: Any, latents: Mapping[str, Tensor]) -> tuple[Any, Tensor]:
        """One draw at a time, since not every model takes particles."""
        draws = zip(*(each[: 4 * _EXPANDED_AT] for each in latents.values()), strict=True)
        given = (dict(zip(latents, draw, strict=True)) for draw in draws)
        found = [run_sites(self.model, batch, given=each)[TEXT]["fn"] for each in given]
        shape = batch.sentence_mask.shape
        return found[0], torch.stack([each.plans.expand(*shape, -1) for each in found])

    def _expand(self, plans: Tensor) -> None:
        plans = plans[:_EXPANDED_AT]
        self.centre = _inputs(self.decoder, plans).mean(0)
        self.gradient = torch.zeros_like(self.centre)
        self.fisher = torch.diag_embed(torch.zeros_like(plans[0]))
        for d, sentences in enumerate(self.documents):
            for i, sentence in enumerate(sentences):
                self.gradient[d, i], self.fisher[d, i] = sentence.expansion(
                    self.table, plans[:, d, i]
                )


def _inputs(decoder: Decoder, plans: Tensor) -> Tensor:
    """The logits are linear in the plan, and the network's inputs in its bounded form."""
    return torch.cat([plans, decoder.bounded(plans)], -1) if decoder.reads_plan else plans


def _predicted(predictions: Predictions, table: Tensor, gate: Tensor) -> Iterator[_Sentence]:
    """At a plan of 0."""
    columns = (predictions.rows, predictions.chances)
    for rows, chances in zip(*(each.split(predictions.lengths) for each in columns), strict=True):
        gradient = gate * (table[rows].sum(0) - chances.sum(0) @ table)
        plan, gates = torch.zeros_like(gradient), gate.expand(len(rows), 1)
        yield _Sentence(plan, chances.log(), gates, gradient)


def _held(
    decoder: Decoder, rows: Tensor, size: int, tokens: Tensor, prompt: Any, inputs: Tensor
) -> Iterator[_Sentence]:
    """One pass over a document, forwards and backwards, at each sentence's `_inputs`."""
    tokens = tokens[count_before(tokens == decoder.tokenizer.end) == 0]
    prompt, is_word = tokens.new_tensor(prompt)[None], tokens != decoder.marker
    given = Given(prompt, torch.ones_like(prompt, dtype=torch.bool))
    width = inputs.shape[-1] // (1 + decoder.reads_plan)
    with torch.enable_grad():
        leaf = inputs.detach().requires_grad_()
        plan, bounded = decoder.by_token(leaf[None], tokens[None]).tensor_split([width], -1)
        states = decoder.states(tokens[None], bounded, given)
        states, ends = decoder.with_plan(states, bounded, tokens[None])
        both, words = torch.cat([states, plan], -1)[0, is_word], tokens[is_word]
        gradients, by_row = [], []
        most = max(1, CHUNK_LOGITS // 4 // decoder.vocabulary)
        for part, targets in zip(both.detach().split(most), words.split(most), strict=True):
            own = part.requires_grad_().tensor_split([states.shape[-1]], -1)
            log_probs = decoder.word_logits(*own).log_softmax(-1)
            gradients += torch.autograd.grad(log_probs.gather(1, targets[:, None]).sum(), part)
            probs = log_probs.detach().exp_()
            by_row.append(probs.new_zeros(len(probs), size).index_add_(1, rows, probs))
        total = ends.sum() + (both * torch.cat(gradients)).sum()
        (gradient,) = torch.autograd.grad(total, leaf)
    sentence = count_before(~is_word)[is_word]
    counts = sentence.bincount().tolist()
    log_probs = torch.cat(by_row).clamp_(min=1e-30).log_()
    columns = (log_probs, decoder.plan_gate(states.detach()[0, is_word]))
    parts = zip(*(each.split(counts) for each in columns), strict=True)
    for i, (own, gate) in enumerate(parts):
        yield _Sentence(inputs[i, :width], own, gate, gradient[i])


class _Swapped(Messenger):
    def __init__(self, decoder: Decoder, centre: Tensor, gradient: Tensor, fisher: Tensor) -> None:
        super().__init__()
        self.decoder, self.terms = decoder, (centre, gradient, fisher)

    def _pyro_sample(self, site: Site) -> None:
        if site["name"] == TEXT:
            inputs = _inputs(self.decoder, site["fn"].plans)
            site["fn"] = Quadratic(inputs, *self.terms, site["fn"].event_shape)
