"""What `from_pyro` does with a program's parameters, its plate and its arguments."""

import copy

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.distributions import constraints
from pyro.infer import SVI, Predictive, Trace_ELBO
from pyro.infer.autoguide import (
    AutoDelta,
    AutoGuideList,
    AutoMultivariateNormal,
    AutoNormal,
    AutoNormalMessenger,
)
from pyro.nn import PyroModule, PyroParam, PyroSample
from torch import nn

import ppl_models as ppl
from pyro_programs import Autoencoder, SharedMean, points

pytestmark = pytest.mark.filterwarnings("ignore:In training, the guide's")
QUIET = {"progress": False}
X = points(200)


def pair_of(vae):
    return ppl.from_pyro(vae.model, vae.guide, plate="data")


def scores_of(run):
    return run.evaluate(X[:5], particles=8, **QUIET).per_document.log_likelihood.tolist()


def test_methods_train_in_place_and_score_exactly():
    vae = Autoencoder()
    before = vae.exact(X, 1.0).mean()
    model, guide = pair_of(vae)
    run = ppl.fit(model, guide, X, steps=150, learning_rate=0.05, **QUIET)
    exact = vae.exact(X, model.params()["noise"])
    assert exact.mean() > before + 2
    table = run.evaluate(X[:20], estimator="ais", **QUIET).per_document
    assert table.log_likelihood.tolist() == pytest.approx(exact[:20], abs=0.05)
    assert not [*pyro.get_param_store()]


def test_a_pair_that_svi_trained_is_taken_over_and_the_store_stays_as_it_was():
    vae, store = Autoencoder(), pyro.get_param_store()
    svi = SVI(vae.model, vae.guide, pyro.optim.Adam({"lr": 0.05}), Trace_ELBO())
    for _ in range(20):
        svi.step(X)
    noise, names = store["noise"].item(), set(store)
    assert abs(noise - 1) > 0.1
    model, guide = pair_of(vae)
    table = ppl.Run(model, guide).evaluate(X[:3], estimator="ais", **QUIET).per_document
    assert table.log_likelihood.tolist() == pytest.approx(vae.exact(X[:3], noise), abs=0.05)
    assert vae.encoder.training
    ppl.check_guide(model, guide, X[:4])
    ppl.fit(model, guide, X, steps=20, valid_size=0, **QUIET)
    assert model.params()["noise"] != noise
    assert (store["noise"].item(), set(store)) == (noise, names)


def test_a_second_instance_trains_its_own_weights():
    first, second = Autoencoder(), Autoencoder()
    first.model(X)
    before = [copy.deepcopy(each.decoder.weight) for each in (first, second)]
    ppl.fit(*pair_of(second), X, steps=3, valid_size=0, **QUIET)
    assert torch.equal(first.decoder.weight, before[0])
    assert not torch.equal(second.decoder.weight, before[1])


def test_stock_svi_trains_the_two_modules():
    model, guide = pair_of(vae := Autoencoder())
    before = vae.encoder[2].weight.clone()
    SVI(model, guide, pyro.optim.Adam({"lr": 0.05}), Trace_ELBO()).step(X)
    assert model.params()["noise"] != 1
    assert not torch.equal(before, vae.encoder[2].weight)


def test_freeze_model_trains_what_the_guide_registers_alone():
    model, guide = pair_of(vae := Autoencoder())
    decoder, encoder = vae.decoder.weight.clone(), vae.encoder[2].weight.clone()
    ppl.fit(model, guide, X, steps=3, freeze_model=True, valid_size=0, **QUIET)
    assert torch.equal(decoder, vae.decoder.weight)
    assert model.params()["noise"] == 1
    assert not torch.equal(encoder, vae.encoder[2].weight)


@pytest.mark.parametrize("as_functions", [False, True])
def test_a_run_loads_with_its_parameters_constraints_and_running_means(tmp_path, as_functions):
    def build():
        vae = Autoencoder()
        if as_functions:
            return vae, ppl.from_pyro(lambda x: vae.model(x), lambda x: vae.guide(x))
        return vae, pair_of(vae)

    trained, pair = build()
    run = ppl.fit(*pair, X, steps=10, out=tmp_path / "run", **QUIET)
    fresh, (model, guide) = build()
    loaded = ppl.load(tmp_path / "run", model=model, guide=guide)
    loaded.save(tmp_path / "again")  # before any call
    assert as_functions or torch.equal(fresh.decoder.weight, trained.decoder.weight)
    assert scores_of(loaded) == scores_of(run)
    assert torch.equal(fresh.encoder[0].running_mean, trained.encoder[0].running_mean)
    assert model.params() == pair[0].params()
    _, (model, guide) = build()
    assert scores_of(ppl.load(tmp_path / "again", model=model, guide=guide)) == scores_of(run)


def test_resuming_gives_the_weights_of_one_training(tmp_path):
    def train(folder, stop=None, **options):
        def stopping(record):
            if record["step"] == stop:
                raise InterruptedError

        torch.manual_seed(0)
        optimizer = pyro.optim.Adam({"lr": 0.02})
        options |= {"steps": 8, "optimizer": optimizer, "callbacks": [stopping], "valid_size": 0}
        return ppl.fit(*pair_of(Autoencoder()), X, out=tmp_path / folder, **options, **QUIET)

    with pytest.raises(InterruptedError):
        train("parts", stop=4)
    assert scores_of(train("parts", resume=True)) == scores_of(train("whole"))


def test_another_programs_run_is_refused(tmp_path):
    ppl.fit(*pair_of(Autoencoder()), X, steps=1, out=tmp_path / "run", **QUIET)
    wider = Autoencoder()
    wider.decoder = nn.Linear(3, 4)
    with pytest.raises(ppl.InputError, match="do not fit"):
        model, guide = pair_of(wider)
        ppl.load(tmp_path / "run", model=model, guide=guide)
    with pytest.raises(ppl.InputError, match="do not fit"):
        model, guide = pair_of(SharedMean())
        ppl.load(tmp_path / "run", model=model, guide=guide).evaluate(X[:2, 0])


def test_a_pair_that_has_never_run_is_not_saved_empty(tmp_path):
    with pytest.raises(ppl.InputError, match="only when it is called"):
        ppl.Run(*pair_of(Autoencoder())).save(tmp_path / "run")


def test_a_parameter_that_both_programs_name_is_one():
    def model(x):
        with pyro.plate("data", len(x)):
            z = pyro.sample("z", dist.Normal(pyro.param("centre", torch.tensor(0.0)), 1.0))
            pyro.sample("x", dist.Normal(z, 1.0), obs=x)

    def guide(x):
        with pyro.plate("data", len(x)):
            pyro.sample("z", dist.Normal((pyro.param("centre") + x) / 2, 0.5**0.5))

    run = ppl.fit(*ppl.from_pyro(model, guide), X[:, 0], steps=200, valid_size=0, **QUIET)
    assert run.model.params() == run.guide.params()
    assert run.model.params()["centre"].item() == pytest.approx(X[:, 0].mean().item(), abs=0.25)
    assert len([*run.model.parameters(), *run.guide.parameters()]) == 1


def test_a_parameter_that_would_not_train_is_an_error():
    def model(x):
        loc = pyro.param(f"loc_{len(x)}", torch.tensor(0.0))
        with pyro.plate("data", len(x)):
            pyro.sample("x", dist.Normal(loc, 1.0), obs=x)

    with pytest.raises(ppl.InputError, match=r"loc_3.* would not train"):
        ppl.fit(*ppl.from_pyro(model, None), X[:, 0], steps=2, **QUIET)


class Regression(PyroModule):
    def __init__(self):
        super().__init__()
        self.linear = PyroModule[nn.Linear](2, 1, bias=False)
        self.linear.weight = PyroSample(dist.Normal(0.0, 1.0).expand([1, 2]).to_event(2))
        self.noise = PyroParam(torch.tensor(1.0), constraints.positive)

    def forward(self, x, y):
        mean = self.linear(x).squeeze(-1)
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(mean, self.noise), obs=y)


@pytest.mark.slow
@pytest.mark.parametrize("auto", [AutoNormal, AutoMultivariateNormal, AutoDelta])
def test_an_autoguide_serves_the_latents_of_the_corpus(tmp_path, auto):
    x, y = X[:, :2] - 1, X[:, 2] - 1
    data, regression = torch.utils.data.TensorDataset(x, y), Regression()
    pair = ppl.from_pyro(regression, auto(regression))
    run = ppl.fit(*pair, data, steps=500, learning_rate=0.03, out=tmp_path / "run", **QUIET)
    noise = regression.noise.item()
    covariance = (torch.eye(2) + x.T @ x / noise**2).inverse()
    found = run.posterior([data[0]])["linear.weight"]
    assert found.mean[0].tolist() == pytest.approx(covariance @ x.T @ y / noise**2, abs=0.05)
    spread = 0 if auto is AutoDelta else covariance.diag().sqrt()
    assert found.scale[0].numpy() == pytest.approx(spread, rel=0.3, abs=1e-6)
    model, guide = ppl.from_pyro(again := Regression(), auto(again))
    loaded = ppl.load(tmp_path / "run", model=model, guide=guide)
    scores = [each.evaluate([data[0], data[1]], **QUIET).log_likelihood for each in (run, loaded)]
    assert scores[0] == scores[1]


def test_a_run_keeps_the_weights_that_trained_after_the_user_calls_an_autoguide(tmp_path):
    def model(x):
        mu = pyro.sample("mu", dist.Normal(0.0, 10.0))
        with pyro.plate("data", len(x)):
            pyro.sample("x", dist.Normal(mu, 1.0), obs=x)

    def mean(run):
        return run.posterior(x[:1])["mu"].mean.item()

    x, auto = X[:, 0] + 4, AutoNormal(model)
    auto(x)
    run = ppl.fit(*ppl.from_pyro(model, auto), x, steps=60, learning_rate=0.2, **QUIET)
    assert (trained := mean(run)) > 3
    drawn = Predictive(run.model, guide=run.guide, num_samples=8)(x)["mu"]
    assert drawn.mean().item() == pytest.approx(trained, abs=0.5)
    auto(x)  # it takes the store's old values again
    run.save(tmp_path / "run")
    again, guide = ppl.from_pyro(model, AutoNormal(model))
    assert mean(ppl.load(tmp_path / "run", model=again, guide=guide)) == trained


def test_frozen_parts_are_saved_and_stay_in_evaluation_mode(tmp_path):
    def build():
        vae = Autoencoder()
        vae.decoder.requires_grad_(False).eval()
        vae.encoder[0].requires_grad_(False).eval()
        return vae, pair_of(vae)

    vae, pair = build()
    run = ppl.fit(*pair, X, steps=3, out=tmp_path / "run", **QUIET)
    assert not vae.encoder[0].running_mean.any()
    _, (model, guide) = build()
    assert scores_of(ppl.load(tmp_path / "run", model=model, guide=guide)) == scores_of(run)


def test_an_optimizers_settings_get_the_programs_own_names():
    def settings(name):
        return {"lr": 0.0 if name in ("noise", "decoder.bias") else 0.1}

    model, guide = pair_of(vae := Autoencoder())
    weight, bias = (each.clone() for each in vae.decoder.parameters())
    ppl.fit(model, guide, X, steps=2, optimizer=pyro.optim.Adam(settings), valid_size=0, **QUIET)
    assert model.params()["noise"] == 1
    assert torch.equal(bias, vae.decoder.bias)
    assert not torch.equal(weight, vae.decoder.weight)


def test_a_second_guide_reads_the_models_trained_parameters():
    def guide(x):
        with pyro.plate("data", len(x)):
            pyro.sample("latent", dist.Normal(torch.zeros(2), pyro.param("noise")).to_event(1))

    run = ppl.fit(*pair_of(Autoencoder()), X, steps=5, valid_size=0, **QUIET)
    model, other = ppl.from_pyro(run.model, guide)
    assert model is run.model
    scale = ppl.Run(model, other).posterior(X[:1])["latent"].scale[0, 0].item()
    assert scale == pytest.approx(model.params()["noise"].item())
    assert scale != pytest.approx(1)


def test_a_guide_with_a_row_for_each_document_trains_every_row():
    def model(x, index):
        with pyro.plate("data", 40, subsample=index):
            pyro.sample("x", dist.Normal(pyro.sample("z", dist.Normal(0.0, 1.0)), 1.0), obs=x)

    def guide(x, index):
        with pyro.plate("data", 40, subsample=index):
            pyro.sample("z", dist.Normal(pyro.param("loc", torch.zeros(40), event_dim=0), 0.7))

    data = list(zip(x := X[:40, 0], range(40), strict=True))
    run = ppl.fit(*ppl.from_pyro(model, guide), data, steps=400, learning_rate=0.05, **QUIET)
    assert run.guide.params()["loc"].numpy() == pytest.approx(x / 2, abs=0.35)


def test_a_list_of_autoguides_may_have_an_amortised_part():
    def model(x):
        scale = pyro.sample("scale", dist.LogNormal(0.0, 1.0))
        SharedMean().model(x / scale)

    def amortised(x):
        with pyro.plate("data", len(x)):
            pyro.sample("z", dist.Normal(x / 2, 0.7))

    guide = AutoGuideList(model)
    guide.append(AutoDelta(pyro.poutine.block(model, expose=["scale"])))
    guide.append(AutoNormal(pyro.poutine.block(model, expose=["mu"])))
    guide.append(amortised)
    run = ppl.fit(*ppl.from_pyro(model, guide), X[:, 0], steps=2, **QUIET)
    assert run.posterior(X[:2, 0]).by_corpus == ["scale", "mu", "twice"]
    assert run.embed(X[:2, 0])[:, 0] == pytest.approx(X[:2, 0] / 2, abs=1e-5)


def test_what_cannot_be_served_names_the_cause_and_the_way_out():
    vae, x = Autoencoder(), X[:, 0]

    def draws_its_batch(x):
        with pyro.plate("data", 1000, subsample_size=10) as index:
            pyro.sample("x", dist.Normal(pyro.param("loc", torch.zeros(())), 1.0), obs=x[index])

    def in_a_loop(x):
        for at in pyro.plate("data", len(x)):
            pyro.sample(f"x_{at}", dist.Normal(pyro.param("loc", torch.zeros(())), 1.0), obs=x[at])

    def by_feature(x):
        with pyro.plate("features", 4, dim=-2), pyro.plate("data", len(x), dim=-1):
            pyro.sample("x", dist.Normal(pyro.param("loc", torch.zeros(())), 1.0), obs=x.T)

    def for_one_batch(x):
        loc = pyro.param("loc", torch.zeros(len(x), 2))
        with pyro.plate("data", len(x)):
            pyro.sample("latent", dist.Normal(loc, 1.0).to_event(1))

    def reads_the_batch(x):
        pyro.sample("mu", dist.Normal(x.mean() + pyro.param("loc", torch.zeros(())), 1.0))
        with pyro.plate("data", len(x)):
            pyro.sample("z", dist.Normal(x, 1.0))

    for programs, options, data, words in [
        ((vae.model, AutoNormal(vae.model)), {}, X, "tied to that batch.* with a network"),
        ((vae.model, for_one_batch), {}, X, "tied to that batch"),
        ((vae.model, vae.guide), {"plate": "images"}, X, r"has the plates \['data'\]"),
        ((by_feature, None), {}, X, "pass that plate's name"),
        ((draws_its_batch, None), {}, x, "Leave out subsample_size"),
        ((in_a_loop, None), {"plate": "data"}, x, "not by a loop"),
        ((SharedMean().model, reads_the_batch), {}, x, "depends on the batch"),
    ]:
        pyro.clear_param_store()
        if programs[1] is for_one_batch:
            for_one_batch(X)  # as its script left it
        with pytest.raises(ppl.InputError, match=words):
            ppl.fit(*ppl.from_pyro(*programs, **options), data, steps=1, **QUIET)
        with pytest.raises(ppl.InputError, match=words):
            ppl.Run(*ppl.from_pyro(*programs, **options)).evaluate(data[:3], **QUIET)
    with pytest.raises(ppl.InputError, match="Give from_pyro a collate"):
        ppl.fit(*pair_of(vae), [X[0], X[0, :2]], steps=1)
    with pytest.raises(ppl.InputError, match="Write the guide as a function"):
        ppl.from_pyro(vae.model, AutoNormalMessenger(vae.model))
    with pytest.raises(ppl.InputError, match=r"ppl\.from_pyro"):
        ppl.fit(vae.model, vae.guide, X)
