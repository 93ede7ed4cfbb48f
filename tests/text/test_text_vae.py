"""Subclasses of TextVAE with latents of every kind, and the guides that are built for them."""

import itertools
from pathlib import Path

import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch

import helpers
import ppl_models as ppl
from helpers import SMALL_GUIDE, planted, stories
from ppl_models.guides import Amortized, Iterative, Laplace
from ppl_models.run.registry import find_class

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TEXTS = ["A dog. The cat paints a boat. Her brother finds the map.", "A dog follows."]
ONES = torch.ones(3)


def normal(loc=0.0):
    return dist.Normal(loc * ONES, 1.0).to_event(1)


def whole(prior):
    return lambda batch: pyro.sample("z", prior).unsqueeze(-2)


def padded(prior):
    return lambda batch: pyro.sample("z", ppl.Padded(prior, batch.sentence_mask))


def two_levels(batch):
    theta = pyro.sample("theta", dist.Dirichlet(ONES)).unsqueeze(-2)
    return pyro.sample("z", ppl.Padded(normal(theta), batch.sentence_mask))


def numbered(batch):
    steps = [torch.zeros(3)]
    for i, mask in enumerate(batch.sentence_mask.T):
        steps.append(pyro.sample(f"z_{i}", normal(steps[-1]).mask(mask)))
    return torch.stack(steps[1:], -2)


def in_a_plate(batch):
    mask = batch.sentence_mask.T
    with pyro.plate("sentences", len(mask), dim=-2), pyro.poutine.mask(mask=mask):
        return pyro.sample("z", normal()).transpose(-2, -3)


def enumerated(batch):
    kind = pyro.sample("kind", dist.Categorical(ONES), infer={"enumerate": "parallel"})
    return (torch.eye(3)[kind] + pyro.sample("z", normal())).unsqueeze(-2)


LATENTS = {
    "normal": whole(normal()),
    "dirichlet": whole(dist.Dirichlet(ONES)),
    "gamma": whole(dist.Gamma(2 * ONES, 2.0).to_event(1)),
    "interval": whole(dist.Uniform(-ONES, 2.0).to_event(1)),
    "sentences": padded(normal()),
    "shares of sentences": padded(dist.Dirichlet(ONES)),
    "two levels": two_levels,
    "numbered": numbered,
    "in a plate": in_a_plate,
    "enumerated": enumerated,
}


class Mine(ppl.TextVAE):
    def __init__(self, decoder, latents):
        super().__init__(decoder, plan_dim=3)
        self.options["latents"] = latents

    def forward(self, batch):
        with pyro.plate("documents", len(batch)):
            plans = LATENTS[self.options["latents"]](batch)
            pyro.sample("tokens", self.likelihood(batch, plans), obs=batch.tokens)


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    torch.manual_seed(0)
    return helpers.save_network(tmp_path_factory.mktemp("w"), "gpt2", helpers.planted_tokenizer())


def by_the_prior(model, batch, draws=4000):
    """log p(x) of one document by simple Monte Carlo, with no guide."""

    def plans():
        return pyro.poutine.trace(model).get_trace(batch).nodes["tokens"]["fn"].plans

    with torch.no_grad():
        each = model.likelihood(batch, torch.stack([plans() for _ in range(draws)]))
        return (each.log_prob(batch.tokens).logsumexp(0) - torch.tensor(draws).log()).item()


@pytest.mark.parametrize("guide_class", [Amortized, Iterative])
@pytest.mark.parametrize("latents", LATENTS)
def test_a_built_guide_passes_the_checks_trains_and_loads(decoder, tmp_path, latents, guide_class):
    model = Mine(decoder, latents)
    helpers.shake(guide := guide_class(model, **SMALL_GUIDE))
    assert ppl.check_guide(model, guide, model.collate(TEXTS)).warnings == []
    settings = {"steps": 1, "topic_steps": 1, "valid_size": 0, "skip_check": True}
    run = ppl.fit(model, guide, stories(8), out=tmp_path / "run", progress=False, **settings)
    assert [record["stage"] for record in run.history] == ["topics", "decoder"]
    loaded = ppl.load(tmp_path / "run", model=Mine)
    one, other = (e.evaluate(TEXTS, estimator="is", particles=2).elbo for e in (run, loaded))
    assert one == other
    assert len(run.generate(like=TEXTS, max_length=4)) == 2


@pytest.mark.parametrize("latents", ["dirichlet", "gamma", "shares of sentences", "enumerated"])
def test_its_likelihood_is_that_of_simple_monte_carlo(decoder, latents):
    model = Mine(decoder, latents).eval()
    run, texts = ppl.Run(model, Iterative(model, **SMALL_GUIDE)), ["A dog. A cat."]
    wanted = by_the_prior(model, model.collate(texts), 1500)
    sampled = run.evaluate(texts, estimator="is", particles=40_000).log_likelihood
    assert sampled == pytest.approx(wanted, abs=0.2)
    if latents in ("dirichlet", "gamma"):
        assert (scores := run.evaluate(texts, particles=64)).estimator == "ais"
        assert scores.log_likelihood == pytest.approx(wanted, abs=0.3)
        fitted = ppl.Run(model, Laplace(model)).evaluate(texts, estimator="is", particles=256)
        assert wanted - 1.5 < fitted.elbo < wanted + 0.1


def test_a_dirichlet_learns_planted_topics_and_steers_by_them(words, tmp_path):
    model_class = find_class("model", f"{EXAMPLES}/topic_guided.py:TopicGuided")
    model, (texts, names) = model_class(words, topics=8), planted(300)
    guide, settings = Amortized(model, **SMALL_GUIDE), {"topic_steps": 150, "steps": 60, "rate": 4}
    run = ppl.fit(model, guide, texts, learning_rate=3e-3, progress=False, **settings)
    assert model.options["plan_gain"] == pytest.approx(0.25 / (7 / 64 / 9) ** 0.5, rel=0.25)
    shares = run.embed(texts[:30])
    assert shares.sum(1) == pytest.approx(1, abs=1e-4)
    written = run.generate(like=texts[:60], max_length=60, guards=False)
    assert (
        sum(helpers.topic_of(a) == b for a, b in zip(written, names, strict=False)) >= 31
    )  # chance is 20
    assert len(run.interpolate(*texts[:2], n=3, max_length=4)) == 3
    with pytest.raises(ppl.InputError, match='shift would move its "theta" out of'):
        run.generate(1, shift=torch.ones(8))
    run.save(tmp_path / "run")
    assert (ppl.load(tmp_path / "run", model=model_class).embed(texts[:30]) == shares).all()
    assert ppl.load(tmp_path / "run", model=model_class(words, 8)).model.options == model.options


def test_discrete_states_train_and_their_likelihood_is_the_sum_over_all_paths(words):
    model = find_class("model", f"{EXAMPLES}/sentence_states.py:SentenceStates")(words, states=3)
    texts, _ = planted(300)
    settings = {"topic_steps": 150, "steps": 5, "progress": False}
    run = ppl.fit(model, Amortized(model, **SMALL_GUIDE), texts, **settings)
    text = min(texts, key=len)
    batch, paths = model.collate([text]), itertools.product(range(3), repeat=3)
    each = [pyro.condition(model, {"states": torch.eye(3)[None, [*path]]}) for path in paths]
    joint = torch.stack([pyro.poutine.trace(e).get_trace(batch).log_prob_sum() for e in each])
    scores = ppl.Run(model, Amortized(model)).evaluate([text], particles=4000)  # a wide guide
    assert scores.log_likelihood == pytest.approx(joint.logsumexp(0).item(), abs=0.15)
    assert run.evaluate(texts[:20], particles=1).kl["states"] > 20 * 0.5
    assert run.posterior([text])["states"].mean[0].sum(-1) == pytest.approx(1, abs=1e-4)
    assert len(run.rewrite(text, 1, n=2, max_length=5)) == 2
    with pytest.raises(ppl.InputError, match='"states" is discrete'):
        Iterative(model)


def test_plans_that_do_not_fit_are_explained(decoder):
    model = Mine(decoder, "normal")
    with pytest.raises(ppl.InputError, match=r"shape \[2, 3\].* = \[2, 3, 3\].*unsqueeze"):
        model.likelihood(model.collate(TEXTS), torch.zeros(2, 3))


def test_a_model_that_reads_a_field_gets_its_guide_from_the_first_batch(decoder, tmp_path):
    class ByYear(ppl.TextVAE):
        def forward(self, batch):
            years = torch.tensor([[each["year"]] for each in batch.fields])
            with pyro.plate("documents", len(batch)):
                plans = pyro.sample("z", normal(years)).unsqueeze(-2)
                pyro.sample("tokens", self.likelihood(batch, plans), obs=batch.tokens)

    corpus = ppl.Corpus.from_pandas(pd.DataFrame({"text": stories(8), "year": [0.0, 1.0] * 4}))
    model = ByYear(decoder, plan_dim=3)
    settings = {"steps": 1, "topic_steps": 1, "progress": False, "out": tmp_path / "run"}
    run = ppl.fit(model, Amortized(model, **SMALL_GUIDE), corpus, **settings)
    assert (ppl.load(tmp_path / "run", model=ByYear).embed(corpus) == run.embed(corpus)).all()
    assert len(run.generate(2, fields={"year": 1.0}, max_length=3)) == 2


def test_the_closing_warning_names_a_model_for_single_sentences(decoder, recwarn):
    def warns(texts):
        recwarn.clear()
        model = ppl.HTHVAE(decoder, **helpers.SMALL)
        guide = Amortized(model, **SMALL_GUIDE)
        ppl.fit(model, guide, texts, topic_steps=25, steps=0, beta=20, progress=False)
        return any("use the model optimus" in str(each.message) for each in recwarn)

    assert warns([text for text in stories(200) if text.count(".") == 1])
    assert not warns([text for text in stories(60) if text.count(".") > 1])
