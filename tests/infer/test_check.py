import pickle
import runpy
from pathlib import Path

import pyro
import pytest
import torch
from pyro import distributions as dist
from pyro.infer.autoguide import AutoNormal
from torch import nn

import ppl_models as ppl
from helpers import SMALL_GUIDE, batch_of, same_weights, shake, snapshot, stories
from ppl_models.guides import Exact, Flow, LowRank, MeanField, Structured

Backward = runpy.run_path(str(Path(__file__).parents[2] / "examples/backward.py"))["Backward"]
MODEL = ppl.LinearGaussian()
DOCUMENTS = [x for n in (2, 5, 3) for x in MODEL.sample(1, sentences=(n, n), seed=n)]
BATCH = MODEL.collate(DOCUMENTS)
FAULTS = {}


def has(kind, words):
    """Marks a guide with the one fault that it has, and words of the message."""
    return lambda guide_class: FAULTS.setdefault(guide_class, (kind, words)) and guide_class


class Sound(nn.Module):
    def __init__(self):
        super().__init__()
        self.to_z_t, self.to_z = nn.Linear(2, 2), nn.Linear(2, 2)

    def forward(self, batch):
        with pyro.plate("documents", len(batch)):
            z_t = pyro.sample("z_t", self.q_z_t(batch))
            pyro.sample("z", self.q_z(batch, z_t))

    def q_z_t(self, batch):
        return dist.Normal(self.loc(batch), 0.5).to_event(1)

    def loc(self, batch):
        return self.to_z_t(batch.x[:, 0])

    def q_z(self, batch, z_t):
        return ppl.Padded(dist.Normal(self.to_z(batch.x), 0.5).to_event(1), batch.sentence_mask)


@has("missing", 'does not sample "z"')
class Missing(Sound):
    def forward(self, batch):
        with pyro.plate("documents", len(batch)):
            pyro.sample("z_t", self.q_z_t(batch))


@has("extra", '"noise" that is no latent')
class Extra(Sound):
    def loc(self, batch):
        return super().loc(batch) + pyro.sample("noise", dist.Normal(0.0, 1.0))[..., None]


@has("shape", "event shape [2]")
class NoEvent(Sound):
    def q_z_t(self, batch):
        return dist.Normal(self.loc(batch), 0.5)


@has("shape", "event shape [1]")
class TooNarrow(Sound):
    def loc(self, batch):
        return super().loc(batch)[:, :1]


class NoRoomForParticles(Sound):
    def q_z(self, batch, z_t):
        loc = self.to_z(batch.x) + z_t[:, None]
        return ppl.Padded(dist.Normal(loc, 0.5).to_event(1), batch.sentence_mask)


@has("shape", "a batch of another size")
class FixedSize(Sound):
    def loc(self, batch):
        return super().loc(batch).view(3, 2)


@has("plate", "outside any plate")
class NoPlate(Sound):
    def forward(self, batch):
        z_t = pyro.sample("z_t", self.q_z_t(batch))
        pyro.sample("z", self.q_z(batch, z_t))


@has("plate", "in the plate data")
class OtherPlate(Sound):
    def forward(self, batch):
        with pyro.plate("data", len(batch)):
            pyro.sample("z", self.q_z(batch, pyro.sample("z_t", self.q_z_t(batch))))


@has("support", "prior's support")
class Positive(Sound):
    def q_z_t(self, batch):
        return dist.LogNormal(self.loc(batch), 0.5).to_event(1)


@has("support", "prior's support")
class Point(Sound):
    def q_z_t(self, batch):
        return dist.Delta(self.loc(batch), event_dim=1)


@has("support", "prior's support")
class Sphere(Sound):
    def q_z_t(self, batch):
        return dist.ProjectedNormal(self.loc(batch))


@has("support", "prior's support")
class BoundedSteps(Sound):
    def q_z(self, batch, z_t):
        def step(previous, x):
            return dist.Uniform(x - 1, x + 1).to_event(1)

        return ppl.MarkovChain(step, MODEL.z_0, self.to_z(batch.x), batch.sentence_mask)


@has("rsample", "Trace_ELBO")
class NoRsample(Sound):
    def q_z_t(self, batch):
        each = dist.Normal(self.loc(batch)[:, None].expand(-1, 2, -1), 0.5).to_event(1)
        return dist.MixtureSameFamily(dist.Categorical(torch.ones(len(batch), 2)), each)


@has("density", "between sampling and scoring")
class DropoutInStep(Sound):
    def q_z(self, batch, z_t):
        def step(previous, x):
            loc = nn.functional.dropout(previous + x, 0.2, self.training)
            return dist.Normal(loc, 0.5).to_event(1)

        return ppl.MarkovChain(step, MODEL.z_0, self.to_z(batch.x), batch.sentence_mask)


@has("density", "from call to call")
class NoiseThatStaysOn(Sound):
    def loc(self, batch):
        return super().loc(batch) + torch.randn(len(batch), 2)


@has("density", "scores it by another")
class DrawsTooNarrowly(Sound):
    class Normal(dist.Normal):
        def rsample(self, sample_shape=()):
            return (self.loc + super().rsample(sample_shape)) / 2

    def q_z_t(self, batch):
        return self.Normal(self.loc(batch), 0.5).to_event(1)


@has("gradient", "to_z_t.weight, to_z_t.bias")
class Detached(Sound):
    def loc(self, batch):
        return super().loc(batch).detach()


@has("nan", '"z" or its density')
class NaN(Sound):
    def q_z(self, batch, z_t):
        loc = self.to_z(batch.x) / batch.sentence_mask[..., None] * 0
        return dist.Normal(loc, 0.5).to_event(2)


@has("nan", "The gradient of to_z_t")
class NaNInTheGradientAlone(Sound):
    def loc(self, batch):
        return (0 * super().loc(batch)).sqrt()


@has("documents", "the others in its batch")
class Centred(Sound):
    def loc(self, batch):
        return super().loc(batch) - super().loc(batch).mean(0)


@has("documents", "batch_first")
class ReadsAcrossDocuments(Sound):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(2, 2)

    def loc(self, batch):
        return self.to_z_t(self.gru(batch.x)[0][:, 0])


class Annealed(Sound):
    def forward(self, batch):
        with pyro.poutine.scale(scale=0.5):
            super().forward(batch)


@has("shape", "test_check.py")
class NoUnsqueeze(Sound):
    def q_z(self, batch, z_t):
        return dist.Normal(self.to_z(batch.x) + z_t, 0.5).to_event(2)


@has("shape", "pyro.distributions")
class FromTorch(Sound):
    def q_z_t(self, batch):
        return torch.distributions.MultivariateNormal(self.loc(batch), torch.eye(2))


class Normalised(Sound):
    def __init__(self):
        super().__init__()
        self.to_z_t = nn.Sequential(self.to_z_t, nn.BatchNorm1d(2))


class Planar(Sound):
    def __init__(self):
        super().__init__()
        self.planar = dist.transforms.Planar(2)

    def q_z_t(self, batch):
        return dist.TransformedDistribution(super().q_z_t(batch), [self.planar])


class AveragesThePadding(Sound):
    def loc(self, batch):
        return self.to_z_t(batch.x.mean(1))


class Reversed(Sound):
    def forward(self, batch):
        with pyro.plate("documents", len(batch)):
            z = pyro.sample("z", self.q_z(batch, None))
            pyro.sample("z_t", dist.Normal(self.loc(batch) + z[..., 0, :], 0.5).to_event(1))


@pytest.mark.parametrize("guide_class", FAULTS)
def test_each_fault_is_named_and_no_other(guide_class):
    kind, words = FAULTS[guide_class]
    with pytest.raises(ppl.GuideError) as raised:
        ppl.check_guide(MODEL, guide_class(), BATCH)
    assert {fault.kind for fault in raised.value.faults} == {kind}
    assert words in str(raised.value)
    assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("guide_class", "vectorized"), [(NoRoomForParticles, False), (Annealed, True)]
)
def test_a_guide_need_not_broadcast_and_may_be_scaled(guide_class, vectorized):
    guide = guide_class()
    assert ppl.check_guide(MODEL, guide, BATCH).vectorized == vectorized
    scores = ppl.Run(MODEL, guide).evaluate(DOCUMENTS, estimator="ais", progress=False)
    assert scores.elbo < scores.log_likelihood == pytest.approx(scores.exact, abs=0.05)


def test_padding_is_a_warning_only():
    with pytest.warns(UserWarning, match="depends on its padding"):
        report = ppl.check_guide(MODEL, AveragesThePadding(), BATCH)
    assert [fault.kind for fault in report.warnings] == ["padding"]


@pytest.mark.parametrize(("guide_class", "kind"), [(Normalised, "batch norm"), (Planar, "inverse")])
def test_these_train_and_score_with_a_warning(guide_class, kind):
    with pytest.warns(UserWarning, match="LayerNorm|latest draw"):
        (fault,) = ppl.check_guide(MODEL, guide_class(), BATCH).warnings
        run = ppl.fit(MODEL, guide_class(), DOCUMENTS, steps=2, progress=False)
    assert fault.kind == kind
    for options in ({}, {"estimator": "smc"}, {"refine": 2}):
        scores = run.evaluate(DOCUMENTS, **options)
        assert scores.elbo < scores.log_likelihood < scores.exact


def test_mistakes_around_the_guide_are_named(make_pair):
    class NoEventInStep(Sound):
        def q_z(self, batch, z_t):
            return ppl.MarkovChain(
                lambda z, x: dist.Normal(z, 1), MODEL.z_0, batch.x, batch.sentence_mask
            )

    model, guide = make_pair()
    guide.kept = model
    for arguments, message in (
        ((MODEL, NoEventInStep(), BATCH), r"to_event\(1\)"),
        ((MODEL, Sound(), DOCUMENTS), "model.collate"),
        ((model, guide, model.collate(["A dog."])), "shares parameters"),
    ):
        with pytest.raises(ppl.InputError, match=message):
            ppl.check_guide(*arguments)


def test_two_pyro_modules_keep_their_own_weights():
    class Own(pyro.nn.PyroModule):
        def __init__(self, scale):
            super().__init__()
            self.scale = pyro.nn.PyroParam(torch.tensor(scale), dist.constraints.positive)

        def forward(self, batch):
            with pyro.plate("documents", len(batch)):
                pyro.sample("z_t", dist.Normal(torch.zeros(2), self.scale).to_event(1))
                each = dist.Normal(batch.x, self.scale).to_event(1)
                pyro.sample("z", ppl.Padded(each, batch.sentence_mask))

    guides = {"narrow": Own(0.5), "wide": Own(3.0)}
    for guide in guides.values():
        ppl.check_guide(MODEL, guide, BATCH)
    both = ppl.compare(MODEL, guides, DOCUMENTS, refine=1, progress=False)
    assert both.elbo["wide"] < both.elbo["narrow"] - 50
    assert guides["wide"].scale_unconstrained.exp().item() == pytest.approx(3)


def test_a_dependency_against_the_models_order_rules_out_the_closed_form():
    with pytest.warns(UserWarning, match="closed-form KL does not hold"):
        report = ppl.check_guide(MODEL, Reversed(), BATCH)
    assert not report.closed_form["z"]
    assert not report.smc


@pytest.mark.filterwarnings("ignore:The guide's .z_t. depends")
def test_fit_and_our_elbo_are_right_for_such_a_guide():
    guide, ours = Reversed(), ppl.ELBO(num_particles=40_000, vectorize_particles=True)
    pyros = pyro.infer.Trace_ELBO(40_000, vectorize_particles=True)
    assert ours.loss(MODEL, guide, BATCH) == pytest.approx(pyros.loss(MODEL, guide, BATCH), 0.01)
    with pytest.warns(UserWarning, match="Trace_ELBO takes the place"):
        ppl.fit(MODEL, guide, DOCUMENTS, steps=1, objective=pyro.infer.TraceMeanField_ELBO())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("guide_class", [MeanField, Structured, LowRank, Flow, Backward])
@pytest.mark.parametrize("preset", ["topics", "paper", None])
def test_our_guides_pass_and_are_left_as_they_were(make_pair, guide_class, preset):
    model, batch, options = MODEL, BATCH, {}
    if preset:
        model, _ = make_pair(preset=preset)
        batch, options = batch_of(model, stories(4)), SMALL_GUIDE
    guide = guide_class(model, **options)
    for _ in ("new", "shaken"):
        before, stream = snapshot(guide), torch.get_rng_state()
        report = ppl.check_guide(model, guide, batch)
        assert same_weights(before, snapshot(guide))
        assert torch.equal(stream, torch.get_rng_state())
        assert report.smc
        assert report.closed_form["z"] == (guide_class not in (LowRank, Flow))
        shake(guide)


@pytest.mark.filterwarnings("error")
def test_plain_exact_and_automatic_guides_pass():
    assert "z in closed form. SMC takes it" in repr(ppl.check_guide(MODEL, Sound(), BATCH))
    assert ppl.check_guide(MODEL, Exact(MODEL), BATCH).smc
    assert not ppl.check_guide(MODEL, AutoNormal(MODEL), BATCH).smc


@pytest.mark.filterwarnings("error")
def test_rounding_in_a_very_narrow_chain_is_no_fault(make_pair):
    model, _ = make_pair(shaken=True)
    with torch.no_grad():  # far from zero, at the least scale
        model.transition.head.mlp[-1].bias.copy_(torch.tensor([10.0, -10, -30, -30]))
    guide = Structured(model, **SMALL_GUIDE)
    assert ppl.check_guide(model, guide, batch_of(model, stories(4))).warnings == []


def test_fit_checks_first_unless_told_not_to(tmp_path):
    with pytest.raises(ppl.GuideError, match="No gradient"):
        ppl.fit(MODEL, Detached(), DOCUMENTS, steps=1, out=tmp_path / "run")
    assert ppl.fit(MODEL, Detached(), DOCUMENTS, steps=1, skip_check=True).history


def test_a_guide_without_rsample_trains_by_pyros_elbo():
    guide = NoRsample()
    before = snapshot(guide.to_z_t)
    ppl.fit(MODEL, guide, DOCUMENTS, steps=3, objective=pyro.infer.Trace_ELBO(), valid_size=0)
    assert not same_weights(before, snapshot(guide.to_z_t))


@pytest.mark.parametrize("guide_class", [Missing, Extra, Point, Sphere])
def test_scoring_refuses_a_guide_that_would_give_a_wrong_number(guide_class):
    with pytest.raises(ppl.GuideError):
        ppl.estimate(MODEL, guide_class(), BATCH)
    with pytest.raises(ppl.GuideError):
        ppl.Run(MODEL, guide_class()).evaluate(DOCUMENTS)
