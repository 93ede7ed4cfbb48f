"""The programs in examples/, each against an independent answer where there is one."""

import ast
import itertools
import json
from pathlib import Path

import pyro
import pytest
import torch
from pyro.distributions import Normal

import helpers
import ppl_models as ppl
from helpers import SMALL, SMALL_GUIDE, planted, stories
from ppl_models.guides import MeanField
from ppl_models.run.registry import find_class

EXAMPLES = Path(__file__).parent.parent / "examples"
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def example(name):
    return find_class("model", str(EXAMPLES / name))


def labelled(folder, n, share=1.0):
    texts, topics = planted(n)
    rows = (
        {"text": text, "category": topic if at < share * n else None}
        for at, (text, topic) in enumerate(zip(texts, topics, strict=True))
    )
    (file := folder / f"{n}-{share}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return ppl.Corpus.read(file), topics


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    folder = tmp_path_factory.mktemp("words")
    torch.manual_seed(0)  # or its weights would depend on which tests ran before
    return helpers.save_network(folder, "gpt2", helpers.planted_tokenizer())


@pytest.mark.parametrize("file", sorted(EXAMPLES.glob("*.py")), ids=lambda file: file.stem)
def test_an_example_is_short_and_uses_public_names_alone(file):
    assert len(file.read_text().splitlines()) < 50
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("ppl_models"):
            assert node.module in ("ppl_models", "ppl_models.guides")
        assert not (isinstance(node, ast.Attribute) and node.attr[0] == "_" != node.attr[1])


def test_prodlda_finds_planted_topics_and_its_likelihood_is_that_of_quadrature(tmp_path):
    (corpus, topics), model_class = labelled(tmp_path, 200), example("prodlda.py:ProdLDA")
    model = model_class(**model_class.options_from(corpus), topics=2)
    guide = example("prodlda.py:Guide")(model, width=16)
    run = ppl.fit(model, guide, corpus, steps=120, progress=False)
    theta = run.posterior(corpus)["theta"].mean[:, 0]
    by_topic = [theta[[each == name for each in topics]].mean() for name in helpers.TOPICS]
    assert max(by_topic) - min(by_topic) > 0.3
    # theta depends on h_0 - h_1 alone, which has the variance 2.
    gap = torch.linspace(-9, 9, 3001)
    logits = 10 * model.beta(torch.stack([gap, 0 * gap], 1).softmax(1))
    joint = model.collate(corpus[:4]) @ logits.log_softmax(1).T + Normal(0, 2**0.5).log_prob(gap)
    exact = joint.logsumexp(1) + (gap[1] - gap[0]).log()
    scores = run.evaluate(corpus[:4], particles=4000, progress=False)
    assert scores.per_document.log_likelihood.tolist() == pytest.approx(exact.tolist(), abs=0.2)
    assert scores.tokens == model.collate(corpus[:4]).sum()


def test_the_hidden_states_are_summed_out_as_by_brute_force(decoder):
    model = example("hidden_states.py:HiddenStates")(3, decoder=decoder, **SMALL)
    helpers.shake(model)
    batch = model.collate(["A dog. A cat. A map.", "A boat."])
    trace = pyro.poutine.trace(model).get_trace(batch)
    z, prior = trace.nodes["z"]["value"], trace.nodes["z"]["fn"]
    first, moves = model.first.log_softmax(0), model.moves.log_softmax(1)
    for d, n in enumerate([3, 1]):
        paths = torch.tensor([*itertools.product(range(3), repeat=n)])
        emitted = Normal(model.loc[paths], model.log_scale[paths].exp()).log_prob(z[d, :n])
        joint = first[paths[:, 0]] + moves[paths[:, :-1], paths[:, 1:]].sum(1) + emitted.sum((1, 2))
        padding = Normal(0, 1).log_prob(z[d, n:]).sum()
        torch.testing.assert_close(prior.log_prob(z)[d], joint.logsumexp(0) + padding)
        states = (joint.softmax(0)[:, None, None] * torch.eye(3)[paths]).sum(0)
        torch.testing.assert_close(trace.nodes["states"]["value"][d, :n], states)


@pytest.mark.slow
def test_every_tool_serves_the_hidden_states(decoder, tmp_path):
    model_class = example("hidden_states.py:HiddenStates")
    model, texts = model_class(3, decoder=decoder, **SMALL), stories(24)
    run = ppl.fit(model, MeanField(model, **SMALL_GUIDE), texts, steps=2, out=tmp_path / "run")
    assert ppl.load(tmp_path / "run", model=model_class).evaluate(texts[:2]) == run.evaluate(
        texts[:2]
    )
    found = [run.evaluate(texts[:2], particles=512, estimator=each) for each in ("is", "smc")]
    assert found[0].log_likelihood == pytest.approx(found[1].log_likelihood, abs=2)
    assert ppl.analysis.surprise(run, texts[:3]).sentences.surprise.notna().all()
    assert "What depends on what?" in ppl.analysis.report(run, texts, tmp_path / "a.html")


def test_a_label_is_learned_and_stays_out_of_the_perplexity(words, tmp_path):
    (corpus, topics), (unlabelled, _) = labelled(tmp_path, 150, 0.5), labelled(tmp_path, 150, 0)
    model = example("semi_supervised.py:SemiSupervised")([*helpers.TOPICS], decoder=words, **SMALL)
    run = ppl.fit(model, MeanField(model, **SMALL_GUIDE), corpus, steps=1, topic_steps=80)
    guesses = run.posterior(unlabelled[100:])["classes"].mean.argmax(1).tolist()
    assert [[*helpers.TOPICS][at] for at in guesses] == topics[100:]
    given, hidden = (
        run.evaluate(each[:3], particles=8, estimator="is") for each in (corpus, unlabelled)
    )
    assert given.perplexity == hidden.perplexity
    assert -3 < given.observed["label"] < -1e-3 < hidden.observed["label"] <= 1e-6


def test_the_script_gets_latents_that_are_used(words, tmp_path):
    corpus, _ = labelled(tmp_path, 150)
    run = example("svi_script.py:train")(corpus, ppl.HTHVAE(words, **SMALL), 160, 10, rate=4)
    found = ppl.analysis.collapse(run, corpus[:30], progress=False)
    assert 2 < found.rate.value < 8
    assert found.z_t.shuffle_cost.exceeds(0.25)  # it is from 0.7 to 13 nats, by the seed
    assert run.evaluate(corpus[:2], particles=2, estimator="is").trained_on == 2
