"""Guides and priors that users bring, and several guides on one model."""

import runpy
from pathlib import Path

import pyro
import pytest
import torch
from sklearn.metrics import adjusted_rand_score

import helpers
import ppl_models as ppl
from helpers import SMALL, SMALL_GUIDE, same_weights, snapshot, stories
from ppl_models.guides import Exact, Flow, LowRank, MeanField, Structured
from ppl_models.run.clusters import responsibilities

EXAMPLE = Path(__file__).parents[2] / "examples/backward.py"
Backward = runpy.run_path(str(EXAMPLE))["Backward"]
TEXTS, HELD_OUT = stories(43)[:40], stories(43)[40:]
QUIET = {"progress": False}
pytestmark = pytest.mark.filterwarnings("ignore:.*had not ended")


@pytest.mark.parametrize("guide_class", [Backward, Structured, LowRank, Flow])
def test_a_new_guide_fits_a_frozen_model_and_reloads(make_pair, tmp_path, guide_class):
    model, _ = make_pair(shaken=True, dropout=0.1)
    guide, before = guide_class(model, **SMALL_GUIDE), snapshot(model)
    untrained = ppl.Run(model, guide).evaluate(HELD_OUT, particles=64).elbo
    settings = {"steps": 25, "topic_steps": 0, "new_learning_rate": 2e-3, "out": tmp_path / "run"}
    run = ppl.fit(model, guide, TEXTS, freeze_model=True, **settings, **QUIET)
    assert same_weights(before, snapshot(model))
    assert all(weight.requires_grad for weight in model.parameters())
    scores = run.evaluate(HELD_OUT, particles=64)
    assert scores.elbo > untrained
    opened = ppl.load(tmp_path / "run", guide=Backward if guide_class is Backward else None)
    assert opened.evaluate(HELD_OUT, particles=64) == scores
    assert len(opened.generate(like=HELD_OUT, max_length=5)) == 3
    assert [len(z) for z in opened.posterior(HELD_OUT).z.mean] == [t.count(".") for t in HELD_OUT]


def test_start_from_copies_the_parts_that_two_guides_share(make_pair):
    model, first = make_pair(shaken=True)
    guide = Flow(model, **SMALL_GUIDE)
    run = ppl.fit(model, guide, TEXTS, steps=0, freeze_model=True, start_from=first, **QUIET)
    wanted = ppl.Run(model, first).evaluate(HELD_OUT).log_likelihood
    assert run.evaluate(HELD_OUT).log_likelihood == pytest.approx(wanted, rel=1e-5)


def test_the_table_is_that_of_evaluate():
    model = ppl.LinearGaussian()
    documents, guide = model.sample(20), MeanField(model)
    guides = {"exact": Exact(model), "poor": guide}
    table = ppl.compare(model, guides, documents, particles=8, refine=5, **QUIET)
    assert list(table.index) == ["exact", "exact, refined", "poor", "poor, refined"]
    exact = model.log_likelihood(documents).mean().item()
    best = table.loc["exact", ["elbo", "log_likelihood", "gap", "ess"]]
    assert best.tolist() == pytest.approx([exact, exact, 0, 8], abs=1e-3)
    scores = ppl.Run(model, guide).evaluate(documents, particles=8)
    assert table.gap["poor"] == pytest.approx((scores.log_likelihood - scores.elbo) / 20)
    assert table.elbo["poor"] < table.elbo["poor, refined"] < exact


def test_swapping_by_the_command(tmp_path, decoder, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.txt").write_text("\n".join(TEXTS))
    Path("test.txt").write_text("\n".join(HELD_OUT))
    train, own = ["train", "ht-hvae", "train.txt", "--steps", 2], ["--guide", f"{EXAMPLE}:Backward"]
    swap = [*train, "--from", "a", "--freeze-model"]
    command(*train, "--decoder", decoder, "--encoder-width", 16, "--out", "a")
    command(*swap, "--guide", "low-rank", "--guide-options", "rank = 2", "--out", "b")
    command(*swap, *own, "--out", "c")
    command(*swap, *own, "--out", "c", "--resume", "--steps", 3)
    assert ppl.load("b").guide.options.items() >= {"rank": 2, "encoder_width": 16}.items()

    scoring = ["test.txt", *own, "--particles", 3, "--estimator", "smc"]
    rows = command("compare", "a", "b", "c", *scoring)["guides"]
    assert [row["guide"] for row in rows] == ["a (iterative)", "b (low-rank)", "c (Backward)"]
    alone = command("evaluate", "c", *scoring)
    assert rows[2]["log_likelihood"] * 3 == pytest.approx(alone["log_likelihood"])
    assert command("generate", "c", "--like", "test.txt", *own, "--max-length", 4)["texts"]

    Path("beside.py").write_text(
        EXAMPLE.read_text().replace("ahead[:0:-1], 1)", "ahead[1:], 1) + 9")
    )
    Path("other.py").write_text("from beside import Backward")
    other = ["--guide", "other.py:Backward"]
    command(*swap, *other, "--out", "e")
    assert ppl.load("e", guide=Backward).guide.options["encoder_width"] == 16
    assert command("compare", "c", "e", *scoring, *other)["guides"][0]["elbo"] == rows[2]["elbo"]
    assert "of 0 runs" in command("compare", "a", *scoring, fails=True)

    command(*train, "--from", "a", "--out", "moved")
    assert "another model" in command("compare", "a", "moved", "test.txt", fails=True)
    assert "FILE.py:" in command("compare", "a", "c", "test.txt", fails=True)
    assert "--from RUN" in command(*train, "--freeze-model", "--out", "d", fails=True)
    assert "global_dim is 64" in command(*swap, "--global-dim", 3, "--out", "d", fails=True)
    assert "one folder" in command(*swap, "--out", "a", "--overwrite", fails=True)


class HeavyTails(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.push = torch.nn.Linear(3, 2)

    def forward(self, z_previous, z_t):
        return pyro.distributions.StudentT(5.0, 0.5 * z_previous + self.push(z_t)).to_event(1)


@pytest.mark.parametrize("guide_class", [MeanField, Structured])
def test_an_outside_transition_trains_evaluates_generates_and_reloads(
    decoder, tmp_path, guide_class
):
    model, again = (ppl.HTHVAE(decoder, transition=HeavyTails(), **SMALL) for _ in range(2))
    before = snapshot(model.transition)
    guide = guide_class(model, **SMALL_GUIDE)
    run = ppl.fit(model, guide, TEXTS, steps=3, out=tmp_path / "run", **QUIET)
    assert not same_weights(before, snapshot(model.transition))
    scores = run.evaluate(HELD_OUT, particles=300, estimator="is")
    by_smc = run.evaluate(HELD_OUT, particles=300, estimator="smc")
    assert by_smc.log_likelihood == pytest.approx(scores.log_likelihood, rel=0.01)
    opened = ppl.load(tmp_path / "run", model=again)
    assert opened.evaluate(HELD_OUT, particles=300, estimator="is") == scores
    assert opened.generate(2, seed=0, max_length=20) == run.generate(2, seed=0, max_length=20)


def test_the_mixture_priors_density_and_clusters_written_out():
    prior, z_t = ppl.MixturePrior(2, clusters=3), torch.randn(5, 2)
    prior.log_scale.data.normal_()
    scale = prior.log_scale.exp()
    each = (-(((z_t[:, None] - prior.loc) / scale) ** 2) / 2).exp().prod(-1)
    each = each / (2 * torch.pi * scale.prod(-1))
    torch.testing.assert_close(prior(None).log_prob(z_t), each.mean(1).log())

    def model(_):
        with pyro.plate("documents", 5):
            pyro.sample("z_t", prior(None))

    def guide(_):
        with pyro.plate("documents", 5):
            pyro.sample("z_t", pyro.distributions.Delta(z_t, event_dim=1))

    torch.testing.assert_close(
        responsibilities(model, guide, None, 2), each / each.sum(1, keepdim=True)
    )


def test_the_mixture_prior_finds_planted_topics(tmp_path):
    decoder = helpers.save_network(tmp_path / "gpt2", "gpt2", helpers.planted_tokenizer())
    texts, losses = helpers.planted(400)[0], {}
    for seed in range(3):  # a mixture has local optima, and the loss tells which start was best
        torch.manual_seed(seed)
        model = ppl.HTHVAE(decoder, clusters=3, **SMALL)
        settings = {"steps": 0, "topic_steps": 300, "out": tmp_path / str(seed), "seed": seed}
        run = ppl.fit(model, MeanField(model, **SMALL_GUIDE), texts, **settings, **QUIET)
        losses[run.folder] = sum([e["loss"] for e in run.history if e["split"] == "train"][-50:])
    best = ppl.load(min(losses, key=losses.get))
    texts, topics = helpers.planted(90, seed=1)
    assert adjusted_rand_score(topics, best.clusters(texts).argmax(1)) > 0.9
