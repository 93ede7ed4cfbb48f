"""Annealing on a text model's held states, and the Laplace guide that comes from them."""

import itertools
import math
import runpy
from pathlib import Path
from unittest import mock

import pyro
import pytest
import torch

import ppl_models as ppl
from helpers import SMALL, SMALL_GUIDE, batch_of, save_network, shake, two_word_tokenizer
from ppl_models.guides import Laplace, MeanField, TopDown
from ppl_models.infer.traces import run_sites, values_of

EXAMPLES = Path(__file__).parents[2] / "examples"
TEXTS = ["A dog. The cat paints.", "My neighbour."]
QUIET = {"progress": False}


def hidden_states(*arguments, **options):
    model = runpy.run_path(str(EXAMPLES / "hidden_states.py"))["HiddenStates"]
    return model(decoder=arguments[0], **options)


@torch.no_grad()
def as_if_trained(model):
    """The latents matter, and reach the words mostly through the logits."""
    shake(model)
    if model.decoder.reads_plan:
        model.decoder.planning.to_input.weight *= 0.1


class Heavy(ppl.HTHVAE):
    """Its prior has heavy tails, and it does not broadcast over particles."""

    def forward(self, batch):
        with pyro.plate("documents", len(batch)):
            z_t = pyro.sample("z_t", pyro.distributions.StudentT(5, torch.zeros(3)).to_event(1))
            chain = ppl.MarkovChain(self.transition, self.z_0, z_t[:, None], batch.sentence_mask)
            z = pyro.sample("z", chain)
            pyro.sample("tokens", self.likelihood(batch, self.planner(z_t, z)), obs=batch.tokens)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_class", "options"),
    [
        (ppl.HTVAE, {"conditional": True}),
        (ppl.HTHVAE, {"plan_enters": "everywhere"}),
        (ppl.HTHVAE, {"clusters": 3}),
        (ppl.HTHVAE, {"preset": "paper"}),
        (hidden_states, {}),
    ],
)
def test_it_agrees_with_many_particles_of_importance_sampling(make_pair, model_class, options):
    model, guide = make_pair(model_class, **options)
    as_if_trained(model)
    batch = batch_of(model, TEXTS, ["A long title", "B"])
    found = ppl.estimate(model, guide, batch, particles=200)
    laplace = ppl.estimate(model, Laplace(model), batch, particles=6000, estimator="is")
    plain = ppl.estimate(model, guide, batch, particles=12_000, estimator="is")
    assert found.estimator == "ais"
    for other in (laplace, plain):
        assert found.log_likelihood.tolist() == pytest.approx(
            other.log_likelihood.tolist(), abs=0.3
        )
    assert laplace.elbo.sum() > plain.elbo.sum()


def test_another_decoder_and_a_model_that_takes_no_particles(llama):
    model = Heavy(llama, **SMALL)
    as_if_trained(model)
    run = ppl.Run(model, MeanField(model, **SMALL_GUIDE))
    found = run.evaluate(TEXTS[1:], temperatures=2, **QUIET)
    plain = run.evaluate(TEXTS[1:], particles=200, estimator="is", **QUIET)
    assert (found.estimator, found.particles) == ("ais", 8)
    assert found.log_likelihood == pytest.approx(plain.log_likelihood, abs=0.6)


@pytest.mark.parametrize(
    ("preset", "plan_enters"),
    [("topics", "logits"), ("topics", "everywhere"), ("paper", "everywhere")],
)
def test_the_quadratic_has_the_likelihoods_gradient_and_curvature(make_pair, preset, plan_enters):
    model, guide = make_pair(shaken=True, preset=preset, plan_enters=plan_enters)
    model.requires_grad_(False).eval()
    batch = batch_of(model, TEXTS[:1])
    latents = {k: v.detach() for k, v in values_of(run_sites(guide, batch, 1)).items()}

    def gradient(held, plans):
        plans = plans.clone().requires_grad_()
        with mock.patch.object(model.planner, "forward", lambda *_: plans):
            site = run_sites(held or model, batch)["tokens"]
        return torch.autograd.grad(site["fn"].log_prob(site["value"]).sum(), plans)[0]

    plans = model.planner(**latents)[0]
    held = model.stand_in(batch, latents)
    torch.testing.assert_close(gradient(held, plans), gradient(None, plans), atol=1e-3, rtol=1e-3)
    # Where the plan reaches the words by its term in the logits alone, holding changes nothing.
    planning = model.decoder.planning
    if plan_enters == "everywhere":
        planning.to_input.weight.zero_(), planning.marker_logit.weight.zero_()
        planning.to_output.weight *= preset == "paper"
    held, step = model.stand_in(batch, latents), 0.01 * torch.randn_like(plans)
    ours, true = (gradient(m, plans - step) - gradient(m, plans + step) for m in (held, None))
    torch.testing.assert_close(ours, true, atol=4e-4, rtol=0.02)


def test_laplace_passes_the_check_and_follows_the_models_weights(make_pair):
    model, _ = make_pair(shaken=True)
    guide, batch = Laplace(model), batch_of(model, TEXTS)
    assert not ppl.check_guide(model, guide, batch).warnings
    shake(model)
    old, new = (ppl.Run(model, each).posterior(TEXTS).z_t.mean for each in (guide, Laplace(model)))
    assert torch.equal(old, new)


def test_the_bracket_is_narrow_on_the_models_own_texts(make_pair):
    model, guide = make_pair(conditional=True)
    as_if_trained(model)
    with torch.no_grad():  # so that its texts end soon
        model.decoder.lm.head.bias = torch.nn.Parameter(torch.zeros(model.decoder.vocabulary))
        model.decoder.lm.head.bias[model.decoder.tokenizer.end] = 4
        model.decoder.planning.marker_logit.bias.fill_(-1.5)
    blanks = ppl.Corpus(["a"] * 3, ["A", "B b", "A"])
    drawn = list(model.simulate(blanks))
    assert sorted(batch.titles[0] for batch, _ in drawn) == sorted(each.title for each in blanks)
    for batch, latents in drawn:
        sentences = 1 + int((batch.tokens == model.decoder.marker).sum())
        assert latents["z"].shape == (1, sentences, 2) == (*batch.sentence_mask.shape, 2)
    found = ppl.analysis.bracket(ppl.Run(model, guide), blanks, **QUIET)
    assert found.per_document.eval("upper - lower").abs().max() < 0.5
    assert math.isfinite(found.lower.value)


def test_the_default_is_annealing_only_with_a_stand_in(make_pair, decoder):
    model = ppl.HVAE(decoder)
    scores = ppl.Run(model, ppl.guides.DocumentGuide(model)).evaluate(TEXTS[1:], **QUIET)
    assert (scores.estimator, scores.particles, scores.log_likelihood_se) == ("is", 32, None)
    scores = ppl.Run(*make_pair()).evaluate(TEXTS, **QUIET)
    assert "annealed importance sampling with 8 chains" in repr(scores)
    assert scores.per_document.log_likelihood_se.between(0, 0.3).all()


def test_it_never_beats_the_entropy_of_its_source(tmp_path):
    """Three fair coins have an entropy of 3 log 2, whatever the model has learned."""
    folder = save_network(tmp_path, "gpt2", two_word_tokenizer())
    texts = [" ".join(each) for each in itertools.product("ab", repeat=3)]
    model = ppl.HTHVAE(folder, **SMALL)
    settings = {"rate": 2, "learning_rate": 1e-2, "valid_size": 0, "batch_size": 8}
    run = ppl.fit(model, TopDown(model, **SMALL_GUIDE), texts, topic_steps=60, steps=60, **settings)
    with pytest.warns(UserWarning, match="trained on"):
        scores = run.evaluate(texts, particles=200, **QUIET)
    assert sum(scores.kl.values()) > 8  # so its latents could give the text away
    # All eight texts are equally likely, and no model gives them more than 1 between them.
    assert 0.5 < scores.per_document.log_likelihood.map(math.exp).sum() < 1.05
    assert -3 * math.log(2) - 1 < scores.log_likelihood / 8 < -3 * math.log(2)
