"""Models that use nothing of ours, and subclasses of HT-HVAE with their own `forward`."""

import math
import sys

import numpy as np
import pyro
import pytest
import torch
from pyro import distributions as dist
from pyro.infer import TraceEnum_ELBO, TraceMeanField_ELBO
from torch import nn
from torch.distributions import register_kl

import ppl_models as ppl
from helpers import SMALL, SMALL_GUIDE, same_weights, snapshot, stories
from ppl_models.guides import MeanField

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
QUIET = {"progress": False}


class Shifted(nn.Module):
    """u ~ N(loc, 1), y ~ N(u, 1), so that y ~ N(loc, 2)."""

    def __init__(self, start=0.0):
        super().__init__()
        self.loc = nn.Parameter(torch.tensor(start))

    def collate(self, documents):
        return torch.tensor([float(each) for each in documents])

    def forward(self, y):
        with pyro.plate("documents", len(y)):
            u = pyro.sample("u", dist.Normal(self.loc, 1.0))
            pyro.sample("y", dist.Normal(u, 1.0), obs=y)


class Linear(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.w = nn.Parameter(torch.tensor([0.3, 0.0, 0.0]))

    def forward(self, y):
        with pyro.plate("documents", len(y)):
            pyro.sample("u", dist.Normal(self.w[0] * y + self.w[1], self.w[2].exp()))


class Mixed(Shifted):
    """u is from one of two Normals, so that y is from a mixture."""

    def forward(self, y):
        with pyro.plate("documents", len(y)):
            k = pyro.sample("k", dist.Bernoulli(0.3), infer={"enumerate": "parallel"})
            u = pyro.sample("u", dist.Normal(self.loc + 3 * k, 1.0))
            pyro.sample("y", dist.Normal(u, 1.0), obs=y)


def numbers(n=200):
    return (2 + math.sqrt(2) * torch.randn(n, generator=torch.Generator().manual_seed(0))).tolist()


def test_a_model_with_two_methods_reaches_its_exact_answers(tmp_path):
    model, data = Shifted(), numbers()
    run = ppl.fit(model, Linear(model), data, steps=300, learning_rate=0.1, valid_size=0, **QUIET)
    assert model.loc.item() == pytest.approx(np.mean(data), abs=0.15)
    y, scores = torch.tensor(data[:20]), run.evaluate(data[:20], particles=256, **QUIET)
    exact = dist.Normal(model.loc, math.sqrt(2)).log_prob(y).tolist()
    assert scores.per_document.log_likelihood.tolist() == pytest.approx(exact, abs=0.05)
    assert list(scores.kl) == ["u"]
    torch.testing.assert_close(
        run.posterior(data[:20]).u.mean, (y + model.loc) / 2, atol=0.2, rtol=0
    )
    assert ppl.analysis.guide_quality(run, data[:8], **QUIET).gap.value < 0.1
    # Under the exact posterior the KL is the mutual information, log(2) / 2.
    found = ppl.analysis.collapse(run, data, **QUIET)
    assert found.u.kl.value == pytest.approx(math.log(2) / 2, abs=0.08)
    table = ppl.compare(model, {"fitted": run.guide, "new": Linear(model)}, data[:20], **QUIET)
    assert table.elbo.idxmax() == "fitted"
    run.save(tmp_path / "run")
    again = ppl.load(tmp_path / "run", model=Shifted(), guide=Linear)
    assert again.evaluate(data[:20], particles=256, **QUIET) == scores
    assert not pyro.get_param_store().keys()


def test_it_resumes_to_the_same_weights(tmp_path):
    def crash(record):
        if record["step"] == 3:
            raise ZeroDivisionError

    def train(**settings):
        return ppl.fit(model := Shifted(), Linear(model), numbers(), steps=6, **settings, **QUIET)

    with pytest.raises(ZeroDivisionError):
        train(out=tmp_path / "run", callbacks=[crash])
    assert same_weights(
        snapshot(train(out=tmp_path / "run", resume=True).guide), snapshot(train().guide)
    )


def test_an_enumerated_site_is_summed_out():
    model, y = Mixed(), torch.tensor([-1.0, 1.5, 4.0])
    run = ppl.Run(model, guide := Linear(model))
    guide.w.data[0] = 0.7
    assert ppl.check_guide(model, guide, y).warnings == []
    joint = torch.tensor([0.7, 0.3]).log() + dist.Normal(
        torch.tensor([0.0, 3]), math.sqrt(2)
    ).log_prob(y[:, None])
    found = run.evaluate(y, particles=4000, **QUIET).per_document.log_likelihood
    assert found.tolist() == pytest.approx(joint.logsumexp(1).tolist(), abs=0.05)
    losses = []
    for elbo in (ppl.ELBO(), TraceEnum_ELBO(max_plate_nesting=1)):
        pyro.set_rng_seed(0)
        losses.append(elbo.loss(model, guide, y))
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    assert run.posterior(y)["k"].mean.argmax(1)[[0, 2]].tolist() == [0, 1]
    assert ppl.analysis.collapse(run, y, **QUIET).u.kl.value > 0
    for objective in (None, TraceEnum_ELBO(max_plate_nesting=1)):
        before = model.loc.item()
        ppl.fit(model, guide, numbers(), steps=2, valid_size=0, objective=objective, **QUIET)
        assert model.loc.item() != before


def test_data_outside_the_plate_is_refused_by_name():
    class Outside(Shifted):
        def forward(self, y):
            pyro.sample("all", dist.Normal(0.0, 1.0).expand(y.shape).to_event(), obs=y)
            super().forward(y)

    model = Outside()
    for skip_check in (False, True):
        with pytest.raises(ppl.InputError, match='"all" is outside'):
            ppl.fit(model, Linear(model), numbers(), steps=1, skip_check=skip_check)
    with pytest.raises(ppl.InputError, match='"all" is outside'):
        ppl.Run(model, Linear(model)).evaluate([1.0])


def test_a_users_closed_form_is_used_as_pyro_uses_it():
    class Own(dist.Laplace):
        pass

    @register_kl(Own, dist.Normal)
    def _(q, p):
        return 7 + q.loc**2 + p.loc  # no real KL, so that it cannot be met by chance

    class OwnGuide(Linear):
        def forward(self, y):
            with pyro.plate("documents", len(y)):
                pyro.sample("u", Own(self.w[0] * y, 1.0))

    model, found = Shifted(), []
    guide, y = OwnGuide(model), torch.tensor([1.0, 2.0])
    for elbo in (ours := ppl.ELBO(), TraceMeanField_ELBO()):
        pyro.set_rng_seed(0)
        loss = elbo.differentiable_loss(model, guide, y)
        found.append([loss, *torch.autograd.grad(loss, [model.loc, guide.w])])
    torch.testing.assert_close(*found)
    torch.testing.assert_close(ours.terms.kl["u"], 7 + (0.3 * y) ** 2)
    assert not isinstance(ppl.IWAE(), TraceMeanField_ELBO)


def test_a_rate_is_held_in_a_script_that_registers_nothing():
    model, elbo, y = Shifted(2.0), ppl.ELBO(rate=1.5), torch.tensor(numbers())
    svi = pyro.infer.SVI(model, Linear(model), pyro.optim.Adam({"lr": 0.05}), elbo)
    rates = [svi.step(y) and elbo.terms.kl["u"].mean().item() for _ in range(400)]
    assert np.mean(rates[-100:]) == pytest.approx(1.5, abs=0.2)  # the ELBO's own is 0.35


def test_the_command_takes_it_from_a_file(tmp_path, command):
    np.save(data := tmp_path / "y.npy", np.array(numbers(60))[:, None])
    own = ["--model", f"{__file__}:Shifted", "--guide", f"{__file__}:Linear"]
    train = ["train", data, *own, "--model-options", "start = 2.0", "--out"]
    command(*train, run := tmp_path / "run", "--steps", 2)
    assert command(*train, run, "--steps", 4, "--resume")["steps"] == 4
    command(*train, tmp_path / "next", "--from", run, "--freeze-model", "--steps", 2)
    assert "--model FILE.py:Shifted" in command("evaluate", run, data, fails=True)
    scores = command("evaluate", run, data, *own, "--limit", 9)
    assert (scores["documents"], scores["measures"]) == (9, "density")
    assert len(command("compare", run, tmp_path / "next", data, *own, "--limit", 3)["guides"]) == 2
    assert command("encode", run, data, *own, "--out", tmp_path / "a.h5")["documents"] == 60
    assert command("analyze", run, data, *own, "--out", tmp_path / "a.html")["verdicts"]


def test_another_packages_entry_points_name_its_classes(tmp_path, monkeypatch, command):
    (about := tmp_path / "other-1.0.dist-info").mkdir()
    (about / "METADATA").write_text("Metadata-Version: 2.1\nName: other\nVersion: 1.0\n")
    (about / "entry_points.txt").write_text(
        "[ppl_models.models]\nshifted = other:Shifted\n[ppl_models.guides]\nlinear = other:Linear\n"
    )
    (tmp_path / "other.py").symlink_to(__file__)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "other", raising=False)
    np.save(data := tmp_path / "y.npy", np.array(numbers(60))[:, None])
    command("train", "shifted", data, "--guide", "linear", "--steps", 2, "--out", tmp_path / "run")
    run = ppl.load(tmp_path / "run")
    assert (type(run.model).__module__, type(run.guide).__module__) == ("other", "other")


class Placed(ppl.HTHVAE):
    """z_t is at the field `place`, and each z_i at -5."""

    def prior(self, batch):
        loc = torch.full((*batch.sentence_mask.shape, self.local_dim), -5.0)
        return ppl.Padded(dist.Normal(loc, 1e-3).to_event(1), batch.sentence_mask)

    def forward(self, batch):
        place = torch.tensor([[float(each["place"])] * self.global_dim for each in batch.fields])
        with pyro.plate("documents", len(batch)):
            z_t = pyro.sample("z_t", dist.Normal(place, 1e-3).to_event(1))
            z = pyro.sample("z", self.prior(batch))
            pyro.sample("tokens", self.likelihood(batch, self.planner(z_t, z)), obs=batch.tokens)


def test_generation_follows_a_subclasss_forward(decoder):
    model, seen = Placed(decoder, **SMALL), []
    model.decoder.planning.marker_logit.bias.data.fill_(0.0)
    model.planner.register_forward_pre_hook(lambda _, latents: seen.append(latents))
    ppl.Run(model).generate(2, fields=[{"place": 3}, {"place": 9}], max_length=12, seed=0)
    z_t, z = seen[-1]
    assert z.shape[1] > 2
    assert (z + 5).abs().max() < 0.01
    assert z_t[:, 0].tolist() == pytest.approx([3, 9], abs=0.01)
    with pytest.raises(ppl.InputError, match='the field "place"'):
        ppl.Run(model).generate()


def test_the_command_gives_fields_to_the_prior(decoder, tmp_path, command):
    ppl.Run(Placed(decoder, **SMALL)).save(tmp_path / "run")
    words = ["generate", tmp_path / "run", "--model", f"{__file__}:Placed", "--max-length", 8]
    assert "--field place=VALUE" in command(*words, fails=True)
    assert len(command(*words, "--field", "place=3")["texts"]) == 3


def test_a_prior_that_a_tool_cannot_follow_is_refused_by_name(decoder):
    class Together(ppl.HTHVAE):
        def forward(self, batch):
            shape = (batch.sentence_mask.shape[1], self.local_dim)
            flat = dist.MultivariateNormal(torch.zeros(n := math.prod(shape)), torch.eye(n) + 1)
            prior = dist.TransformedDistribution(
                flat, torch.distributions.ReshapeTransform((n,), shape)
            )
            with pyro.plate("documents", len(batch)):
                z_t, z = pyro.sample("z_t", self.global_prior(batch)), pyro.sample("z", prior)
                pyro.sample(
                    "tokens", self.likelihood(batch, self.planner(z_t, z)), obs=batch.tokens
                )

    model, texts = Together(decoder, **SMALL), stories(3)
    run = ppl.Run(model, MeanField(model, **SMALL_GUIDE))
    assert math.isfinite(run.evaluate(texts, particles=2).perplexity)
    for tool in (
        run.generate,
        lambda: run.evaluate(texts, estimator="smc"),
        lambda: ppl.analysis.surprise(run, texts),
    ):
        with pytest.raises(ppl.InputError, match='"z"'):
            tool()


def test_a_label_above_the_text_makes_the_scores_conditional_and_says_so():
    class Below(Shifted):
        def forward(self, x):
            with pyro.plate("documents", len(x)):
                y = pyro.sample("y", dist.Bernoulli(0.5), obs=(x > 0).float())
                pyro.sample("tokens", dist.Normal(self.loc * y, 1.0), obs=x)

    above, apart = (ppl.Run(Below(loc)).evaluate([3.0, 2.0], **QUIET) for loc in (3.0, 0.0))
    assert above.given == "y" and "given" not in apart.to_dict()
    assert "log p(x | y)" in str(above) and "log p(y | x)" in str(apart)
    with pytest.raises(ppl.InputError, match="conditional on an observed site"):
        above.against(apart)


@pytest.mark.parametrize(
    ("change", "message"),
    [("factor", 'factor "tilt"'), ("length", "number of sentences"), ("label", "given fields")],
)
def test_generation_refuses_what_it_would_otherwise_ignore(decoder, change, message):
    class Changed(ppl.HTHVAE):
        def forward(self, batch):
            mask = batch.sentence_mask
            loc = mask.sum(-1, keepdim=True) * torch.ones(self.global_dim) * (change == "length")
            with pyro.plate("documents", len(batch)):
                z_t = pyro.sample("z_t", dist.Normal(loc, 1.0).to_event(1))
                z = pyro.sample("z", ppl.MarkovChain(self.transition, self.z_0, z_t[:, None], mask))
                pyro.sample(
                    "tokens", self.likelihood(batch, self.planner(z_t, z)), obs=batch.tokens
                )
                if change == "factor":
                    pyro.factor("tilt", z_t[:, 0])
                if change == "label":
                    labels = torch.tensor([each.get("y", 0.0) for each in batch.fields])
                    pyro.sample("y", dist.Bernoulli(logits=z_t[:, 0]), obs=labels)

    with pytest.raises(ppl.InputError, match=message):
        ppl.Run(Changed(decoder, **SMALL)).generate(fields={"y": 1.0}, max_length=3)


def test_diagnostics_take_an_inner_plate_and_other_supports():
    class Positive(Shifted):
        def forward(self, y):
            with pyro.plate("documents", len(y), dim=-2), pyro.plate("dims", 2, dim=-1):
                u = pyro.sample("u", dist.LogNormal(self.loc, 1.0))
                pyro.sample("y", dist.Normal(u, 1.0), obs=y[:, None].expand(-1, 2))

    class PositiveGuide(Linear):
        def forward(self, y):
            with pyro.plate("documents", len(y), dim=-2), pyro.plate("dims", 2, dim=-1):
                pyro.sample("u", dist.LogNormal(self.w[0] * y[:, None], 0.5))

    run, data = ppl.Run(model := Positive(), PositiveGuide(model)), numbers(6)
    level = ppl.analysis.collapse(run, data, **QUIET).u
    assert (level.active, level.dimensions, len(level.kl_by_dimension)) == (2, 2, 2)
    assert level.ceiling == math.log(6)
    quality = ppl.analysis.guide_quality(run, data[:3], particles=8, **QUIET)
    assert quality.gap.value > 0 and quality.amortisation is None


def test_a_sampled_discrete_site_has_probabilities_as_its_mean():
    class Both(Linear):
        def forward(self, y):
            with pyro.plate("documents", len(y)):
                pyro.sample("k", dist.Bernoulli(0.9))
                pyro.sample("u", dist.Normal(self.w[0] * y, 1.0))

    class Sampled(Shifted):
        def forward(self, y):
            with pyro.plate("documents", len(y)):
                u = pyro.sample("u", dist.Normal(pyro.sample("k", dist.Bernoulli(0.3)), 1.0))
                pyro.sample("y", dist.Normal(u, 1.0), obs=y)

    mean = ppl.Run(model := Sampled(), Both(model)).posterior([1.0, 2.0]).k.mean
    torch.testing.assert_close(mean, torch.tensor([[0.1, 0.9]] * 2), atol=0.1, rtol=0)


def test_a_missing_field_is_named_wherever_it_is_read(decoder):
    run = ppl.Run(model := Placed(decoder, **SMALL), MeanField(model, **SMALL_GUIDE))
    for tool in (run.evaluate, lambda texts: run.generate(like=texts), run.posterior):
        with pytest.raises(ppl.InputError, match='the field "place"'):
            tool(["A dog."])
