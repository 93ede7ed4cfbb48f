"""Each way in which Pyro programs are written, in each tool, against an exact answer."""

import pickle
from contextlib import contextmanager
from functools import partial

import arviz
import h5py
import matplotlib.pyplot as plt
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro import poutine
from pyro.distributions import constraints
from pyro.infer import Trace_ELBO, TraceEnum_ELBO, config_enumerate
from pyro.infer.reparam import LocScaleReparam
from scipy import special, stats

import ppl_models as ppl
from ppl_models.infer.families import families_of
from ppl_models.infer.masks import element_mask
from pyro_programs import NOISE, Chain, Mixture, SharedMean, kalman, padded, sequences

QUIET = {"progress": False}
STYLES = [(".mask", None), ("poutine.mask", None), (".mask", "poutine.mask")]
SEQUENCES = [x for n in (1, 4, 2, 6) for x in sequences(1, (n, n + 1), seed=n)]
X = 1.5 + 2**0.5 * torch.randn(400, generator=torch.Generator().manual_seed(0))


def chain(*styles, collate=padded):
    program = Chain(*styles)
    return ppl.from_pyro(program.model, program.guide, collate=collate)


def log_p(run, documents, **options):
    return run.evaluate(documents, **options, **QUIET).per_document.log_likelihood.to_numpy()


# A site for each step, masks and pyro.markov


@pytest.mark.parametrize("styles", STYLES)
@pytest.mark.parametrize("width", [None, 8])
def test_a_masked_chain_has_the_kalman_filters_likelihood(styles, width):
    run = ppl.Run(*chain(*styles, collate=partial(padded, width=width)))
    exact = [kalman(x)[0] for x in SEQUENCES]
    assert log_p(run, SEQUENCES, particles=4000) == pytest.approx(exact, abs=0.15)
    assert log_p(run, SEQUENCES, estimator="ais") == pytest.approx(exact, abs=0.02)
    scores = run.evaluate(SEQUENCES, refine=10, particles=2000, **QUIET)
    assert scores.per_document.log_likelihood.tolist() == pytest.approx(exact, abs=0.15)
    assert list(scores.kl) == ["z"]
    assert (scores.per_document.kl_z > 0).all()


@pytest.mark.parametrize("styles", STYLES)
def test_our_elbo_is_pyros_on_a_padded_batch(styles):
    program, batch = Chain(*styles), padded(SEQUENCES)
    many = {"num_particles": 20_000, "vectorize_particles": True, "max_plate_nesting": 1}
    with pyro.get_param_store().scope():
        pyros = Trace_ELBO(**many).loss(program.model, program.guide, *batch)
    ours = ppl.ELBO(**many)
    assert ours.loss(*chain(*styles), batch) == pytest.approx(pyros, abs=0.15)
    assert list(ours.terms.kl) == ["z"]


def by_length(documents):
    return padded(sorted(documents, key=len, reverse=True))


@pytest.mark.filterwarnings("error")
def test_a_chain_trains_with_one_name_for_all_of_its_steps():
    model, guide = chain(collate=by_length)
    assert ppl.check_guide(model, guide, padded(SEQUENCES)).closed_form == {"z": True}
    data = sequences(200)
    before = ppl.compare(model, {"q": guide}, data[:20], estimator="ais", **QUIET)
    run = ppl.fit(model, guide, data, steps=90, batch_size=4, learning_rate=0.03, **QUIET)
    assert {name for record in run.history for name in record if "_z" in name} == {"kl_z", "beta_z"}
    after = ppl.compare(model, {"q": guide}, data[:20], estimator="ais", **QUIET)
    exact = np.mean([kalman(x)[0] for x in data[:20]])
    assert after.log_likelihood["q"] == pytest.approx(exact, abs=0.02)
    assert after.kl_to_posterior["q"] < 0.3 < 1 < before.kl_to_posterior["q"]


def test_beta_and_free_bits_take_the_family_even_for_one_step():
    for documents in (SEQUENCES, SEQUENCES[:1]):
        elbo = ppl.ELBO(beta={"z": 0.5}, free_bits={"z": 100.0})
        elbo.loss(*chain(), padded(documents))
        assert torch.allclose(elbo.objective, elbo.terms.reconstruction - 50)


@pytest.mark.parametrize("method", ["guide", "ais"])
def test_a_chains_posterior_has_each_documents_steps_and_no_padding(method):
    run = ppl.Run(*chain(collate=partial(padded, width=8)))
    found = run.posterior(SEQUENCES, method=method, draws=300, **QUIET)
    assert (list(found), found.by_sentence) == (["z"], ["z"])
    assert [each.shape for each in found["z"].draws] == [(300, len(x)) for x in SEQUENCES]
    assert len(found.to_pandas()) == sum(map(len, SEQUENCES))
    for x, mean in zip(SEQUENCES, found["z"].mean, strict=True):
        if method == "ais":
            assert mean.tolist() == pytest.approx(kalman(x)[1], abs=0.1)
        else:
            assert mean[0].item() == pytest.approx(0.4 * x[0].item())


def test_a_latent_that_only_the_model_masks_is_refused():
    def guide(x, mask):
        Chain().guide(x, torch.ones_like(mask))

    pair = ppl.from_pyro(Chain().model, guide, collate=partial(padded, width=6))
    whole = sequences(9, (6, 7))
    documents = [*whole[:2], SEQUENCES[0], *whole[2:]]  # no example of the check's has padding
    for tool in (partial(ppl.fit, *pair, steps=1, valid_size=0), ppl.Run(*pair).evaluate):
        with pytest.raises(ppl.GuideError, match='do not mask "z_2" alike'):
            tool(documents, **QUIET)


def test_a_masked_positive_latent_in_an_inner_plate():
    def program(x, mask, rate=1.0):
        documents, counts = pyro.plate("data", len(x), dim=-2), pyro.plate("counts", x.shape[1])
        with documents, counts, poutine.mask(mask=mask):
            h = pyro.sample("h", dist.Gamma(0.3, rate))
            pyro.sample("x", dist.Poisson(h), obs=x)

    guide = poutine.block(program, hide=["x"])
    run = ppl.Run(*ppl.from_pyro(program, guide, collate=partial(padded, width=5)))
    documents = [torch.tensor([0.0, 4.0]), torch.tensor([1.0, 0.0, 7.0])]
    exact = [stats.nbinom(0.3, 0.5).logpmf(x).sum() for x in documents]
    assert log_p(run, documents, estimator="ais") == pytest.approx(exact, abs=0.15)
    means = run.posterior(documents, method="ais", draws=400, **QUIET)["h"].mean
    assert means[1].tolist() == pytest.approx([0.65, 0.15, 3.65], abs=0.3)


def test_obs_mask_scores_what_was_seen_and_imputes_the_rest():
    def model(x, seen):
        with pyro.plate("data", len(x), dim=-2):
            z = pyro.sample("z", dist.Normal(0.0, 1.0))
            with pyro.plate("items", 3):
                pyro.sample("x", dist.Normal(z, 1.0), obs=x, obs_mask=seen)

    def guide(x, seen):
        precision = 1 + seen.sum(-1, keepdim=True)
        gain = pyro.param("gain", torch.tensor(1.0))
        with pyro.plate("data", len(x), dim=-2):
            loc = gain * (x * seen).sum(-1, keepdim=True) / precision
            z = pyro.sample("z", dist.Normal(loc, precision**-0.5))
            with pyro.plate("items", 3), poutine.mask(mask=~seen):
                pyro.sample("x_unobserved", dist.Normal(z, 1.0))

    x = torch.tensor([2.0, 0.0, 1.0])
    documents = [(x, torch.tensor(seen)) for seen in ([True, False, True], [False, False, True])]
    run = ppl.Run(*ppl.from_pyro(model, guide))
    exact = [
        stats.multivariate_normal(cov=1 + np.eye(int(seen.sum()))).logpdf(x[seen])
        for _, seen in documents
    ]
    for estimator in ("is", "ais"):
        assert log_p(run, documents, estimator=estimator) == pytest.approx(exact, abs=0.01)
    found = run.posterior(documents, draws=400)
    assert [len(each) for each in found["x_unobserved"].mean] == [1, 2]
    assert found["x"].mean[0].tolist() == pytest.approx([2, 1, 1], abs=0.2)
    assert ppl.fit(run.model, run.guide, documents * 4, steps=2, **QUIET).history


@pytest.mark.slow
def test_an_enumerated_hidden_markov_model_has_the_forward_algorithms_likelihood():
    moves = torch.tensor([[0.9, 0.1], [0.3, 0.7]])

    def model(x, mask):
        state = 0
        with pyro.plate("sequences", len(x)):
            shift = pyro.sample("shift", dist.Normal(0.0, 1e-3))
            for t in pyro.markov(range(x.shape[1])):
                with poutine.mask(mask=mask[:, t]):
                    state = pyro.sample(f"state_{t}", dist.Categorical(moves[state]))
                    pyro.sample(f"x_{t}", dist.Normal(state + shift, NOISE), obs=x[:, t])

    def guide(x, mask):
        with pyro.plate("sequences", len(x)):
            pyro.sample("shift", dist.Normal(pyro.param("loc", torch.zeros(())), 1e-3))

    def forward(x):
        shares = np.array([1.0, 0.0])
        for value in x.tolist():
            shares = shares @ moves.numpy() * stats.norm([0, 1], NOISE).pdf(value)
        return np.log(shares.sum()), shares[1] / shares.sum()

    documents = [*SEQUENCES, *sequences(1, (30, 31))]
    run = ppl.Run(*ppl.from_pyro(config_enumerate(model), guide, collate=partial(padded, width=31)))
    exact, last = zip(*map(forward, documents), strict=True)
    assert log_p(run, documents) == pytest.approx(exact, abs=0.05)
    assert log_p(run, documents[:2], estimator="ais") == pytest.approx(exact[:2], abs=0.05)
    states = run.posterior(documents, draws=500)["state"].mean
    assert [len(each) for each in states] == [len(x) for x in documents]
    assert [each[-1, 1].item() for each in states] == pytest.approx(last, abs=0.08)
    ppl.fit(run.model, run.guide, documents, steps=1, learning_rate=1e-5, **QUIET)


@given(st.integers(0, 2), st.integers(0, 2), st.integers(0, 99))
def test_an_element_exists_where_it_adds_to_pyros_log_density(before, after, seed):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        inner = dist.Uniform(torch.zeros(3, 2, 4, 2, 2), 2.0).to_event(before)
        whole = inner.mask(torch.rand(inner.batch_shape) < 0.6).to_event(after)
        with poutine.trace() as tracer, poutine.mask(mask=torch.rand(whole.batch_shape) < 0.6):
            pyro.sample("u", whole)
    count = element_mask(tracer.trace.nodes["u"]).sum().item()
    assert tracer.trace.log_prob_sum().item() == pytest.approx(-count * np.log(2), rel=1e-5)


def test_only_numbered_sites_that_are_alike_make_a_family():
    shapes = {"z_1": 2, "z_2": 2, "h1": 8, "h2": 4, "sigma2": 1, "w": 1, "w_1": 1, "w_2": 1}
    assert families_of(shapes) == {name: name for name in shapes} | {"z_1": "z", "z_2": "z"}
    assert families_of({"z_1": 2, "z_2": 2}, known=["z_1", "z_2"])["z_1"] == "z_1"


# A latent or a factor of the corpus, and subsampling


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (None, {}),
        pytest.param(len(X), {}, marks=pytest.mark.slow),
        pytest.param(None, {"objective": Trace_ELBO()}, marks=pytest.mark.slow),
        pytest.param(None, {"micro_batch_size": 8, "particles": 2}, marks=pytest.mark.slow),
    ],
)
def test_small_batches_find_the_conjugate_posterior_of_the_corpus(size, options):
    program = SharedMean(size)
    data = X if size is None else list(zip(X, range(size), strict=True))
    pair = ppl.from_pyro(program.model, program.guide, plate="data")
    run = ppl.fit(*pair, data, batch_size=16, steps=1000, learning_rate=0.05, **options, **QUIET)
    mean, scale = program.exact(X)
    found = run.posterior(data[:3])
    assert found["mu"].mean.item() == pytest.approx(mean, abs=scale)
    assert found["mu"].scale.item() == pytest.approx(scale, rel=0.3)
    predictive = stats.norm(mean, (2 + scale**2) ** 0.5).logpdf(X[:3])
    assert log_p(run, data[:3], particles=200) == pytest.approx(predictive, abs=0.08)


@pytest.mark.slow
def test_large_gradients_do_not_widen_the_posterior_of_the_corpus():
    def model(x):
        mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
        with pyro.plate("data", len(x)):
            pyro.sample("x", dist.Normal(mu, 0.1), obs=x)

    def guide(x):
        scale = pyro.param("scale", torch.tensor(0.1), constraint=constraints.positive)
        pyro.sample("mu", dist.Normal(pyro.param("loc", torch.tensor(0.0)), scale))

    x = X / X.std() / 10
    options = {"batch_size": 8, "steps": 3000, "learning_rate": 0.02}
    found = ppl.fit(*ppl.from_pyro(model, guide), x, **options, **QUIET).guide.params()
    assert found["loc"].item() == pytest.approx(x.mean().item(), abs=0.003)
    assert found["scale"].item() == pytest.approx(0.1 / len(x) ** 0.5, rel=0.2)


def test_a_factor_of_the_corpus_counts_once_in_an_epoch_and_never_in_a_score():
    def model(x):
        loc = pyro.param("loc", torch.zeros(()))
        with pyro.plate("data", len(x)):
            pyro.sample("x", dist.Normal(loc, 1.0), obs=x)
        pyro.factor("ridge", -len(X) * loc**2 / 2)

    run = ppl.fit(*ppl.from_pyro(model, None), X, steps=400, valid_size=0, **QUIET)
    loc = run.model.params()["loc"].item()
    assert loc == pytest.approx(X.mean().item() / 2, abs=0.05)
    assert log_p(run, X[:3]) == pytest.approx(stats.norm(loc).logpdf(X[:3]), abs=1e-5)


def test_a_factor_that_is_computed_from_the_batch_keeps_its_whole_weight_and_has_no_score():
    def model(x):
        loc = pyro.param("loc", torch.zeros(()))
        with pyro.plate("data", len(x)):
            pyro.sample("x", dist.Normal(loc, 1.0), obs=x)
        pyro.factor("ridge", -len(x) * loc**2 / 2)

    run = ppl.fit(*ppl.from_pyro(model, None), X, steps=400, valid_size=0, **QUIET)
    assert run.model.params()["loc"].item() == pytest.approx(X.mean().item() / 2, abs=0.05)
    with pytest.raises(ppl.InputError, match='"ridge" is computed from the batch'):
        run.evaluate(X[:2])


@pytest.mark.slow
def test_a_script_that_scales_its_batches_by_hand_is_not_scaled_twice():
    class ByHand(SharedMean):
        @contextmanager
        def plate(self, x, index):
            with poutine.scale(scale=len(X) / len(x)), pyro.plate("data", len(x)):
                yield

    pair = ppl.from_pyro(ByHand().model, ByHand().guide)
    run = ppl.fit(*pair, X, batch_size=16, steps=1000, learning_rate=0.05, **QUIET)
    assert run.guide.params()["scale"].item() == pytest.approx(SharedMean.exact(X)[1], rel=0.3)


def test_a_constant_scale_that_may_stand_for_the_corpus_is_refused():
    class Constant(SharedMean):
        @contextmanager
        def plate(self, x, index):
            with poutine.scale(scale=len(X) / 16), pyro.plate("data", len(x)):
                yield

    pair = ppl.from_pyro(Constant().model, Constant().guide)
    with pytest.raises(ppl.InputError, match="weighs the documents 25 times as much"):
        ppl.fit(*pair, X, batch_size=16, steps=1, **QUIET)


def test_a_subsample_within_a_document_gives_no_likelihood():
    def model(x):
        with pyro.plate("data", len(x), dim=-2), pyro.plate("words", 10, subsample_size=2) as at:
            pyro.sample("x", dist.Normal(pyro.param("loc", torch.zeros(())), 1.0), obs=x[:, at])

    run = ppl.fit(*ppl.from_pyro(model, None, plate="data"), X.view(40, 10), steps=2, **QUIET)
    with pytest.raises(ppl.InputError, match='"words" takes a subsample'):
        run.evaluate(X.view(40, 10)[:1])


def test_a_reparameterised_site_is_in_the_posterior():
    def guide(x):
        with pyro.plate("data", len(x)):
            pyro.sample("z_decentered", dist.Normal(x / 2, 0.5**0.5))

    model = poutine.reparam(plain_model, {"z": LocScaleReparam(centered=0.0)})
    run = ppl.Run(*ppl.from_pyro(model, guide))
    found = run.posterior(X[:2])
    assert torch.allclose(found["z"].draws, found["z_decentered"].draws)
    assert list(found.to_arviz().observed_data) == ["x"]
    assert log_p(run, X[:2]) == pytest.approx(stats.norm(0, 2**0.5).logpdf(X[:2]), abs=1e-4)


def untrained_shared_mean():
    """Its guide has mu ~ N(0, 0.5), so the predictive is N(0, 1.5)."""
    return ppl.Run(*ppl.from_pyro(SharedMean().model, SharedMean().guide))


@pytest.mark.parametrize("options", [{}, {"estimator": "ais"}, {"refine": 20}])
def test_a_score_is_the_predictive_and_says_so(options):
    x = torch.tensor([0.0, 3.0, -2.0])
    scores = untrained_shared_mean().evaluate(x, particles=3000, **options, **QUIET)
    found = scores.per_document.log_likelihood.tolist()
    assert found == pytest.approx(stats.norm(0, 1.5).logpdf(x), abs=0.05)
    assert (scores.predictive_over, list(scores.kl)) == ("mu", ["z"])
    assert "averaged over the guide's posterior of mu" in repr(scores)


@pytest.mark.parametrize("estimator", ["is", "ais"])
def test_compare_gives_each_guide_its_own_predictive(estimator):
    model, near = ppl.from_pyro(SharedMean().model, SharedMean().guide)
    with pyro.get_param_store().scope():
        pyro.param("loc", torch.tensor(2.0))
        _, far = ppl.from_pyro(SharedMean().model, SharedMean().guide)
    guides, options = {"near": near, "far": far}, {"particles": 2000, "estimator": estimator}
    table = ppl.compare(model, guides, torch.zeros(2), **options, **QUIET)
    assert table.log_likelihood.tolist() == pytest.approx(
        stats.norm([0, 2], 1.5).logpdf(0), abs=0.05
    )
    assert table.kl_to_posterior.between(0, 0.2).all()


@pytest.mark.parametrize("method", ["guide", "ais"])
def test_all_documents_share_the_draws_of_the_corpus(method):
    x = torch.tensor([4.0, -1.0])
    found = untrained_shared_mean().posterior(x, method=method, draws=600, **QUIET)
    mu, z = found["mu"].draws, found["z"].draws
    assert (found.by_corpus, found.by_document) == (["mu", "twice"], ["z"])
    assert (mu.shape, z.shape) == ((600,), (600, 2))
    assert torch.equal(found["twice"].draws, 2 * mu)
    assert mu.mean().item() == pytest.approx(0, abs=0.08)  # the documents give it no weight
    for at in range(2):
        fit = stats.linregress(mu, z[:, at])
        assert (fit.slope, fit.intercept) == pytest.approx((0.5, x[at].item() / 2), abs=0.15)
    assert found.to_pandas("mu").shape == (1, 2)
    assert "<table" in found._repr_html_()


def test_a_file_of_posteriors_has_the_corpus_once(tmp_path):
    run = untrained_shared_mean()
    run.encode(X.repeat(2)[:520], tmp_path / "posterior.h5", **QUIET)
    with h5py.File(tmp_path / "posterior.h5") as file:
        assert file["z/draws"].shape == (520, 16)
        assert file["corpus/mu/draws"][:].tolist() == run.posterior(X[:1])["mu"].draws.tolist()


def test_a_model_with_only_a_latent_of_the_corpus_in_a_plate_of_its_own():
    counts = torch.tensor([[3.0, 1.0], [1.0, 5.0], [2.0, 2.0]])

    def model(group, toss):
        with pyro.plate("groups", 3):
            bias = pyro.sample("bias", dist.Beta(1.0, 1.0))
        with pyro.plate("tosses", len(toss)):
            pyro.sample("toss", dist.Bernoulli(bias[group]), obs=toss)

    def guide(group, toss):
        with pyro.plate("groups", 3):
            pyro.sample("bias", dist.Beta(*pyro.param("counts", counts, constraints.positive).T))

    run, documents = ppl.Run(*ppl.from_pyro(model, guide)), [(0, 1.0), (1, 1.0), (2, 0.0)]
    assert not ppl.check_guide(run.model, run.guide, run.model.collate(documents)).vectorized
    found = log_p(run, documents, estimator="ais")
    assert found == pytest.approx(np.log([3 / 4, 1 / 6, 1 / 2]), abs=0.15)
    posterior = run.posterior(documents, method="ais", **QUIET)
    assert posterior["bias"].mean.tolist() == pytest.approx([3 / 4, 1 / 6, 1 / 2], abs=0.06)
    assert posterior.to_arviz().posterior_predictive.toss.shape == (1, 16, 3)


# Scales, factors in the guide, enumeration and broadcasting


def plain_model(x):
    with pyro.plate("data", len(x)):
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
        pyro.sample("x", dist.Normal(z, 1.0), obs=x)


def exact_guide(x):
    with pyro.plate("data", len(x)):
        pyro.sample("z", dist.Normal(x * pyro.param("gain", torch.tensor(0.5)), 0.5**0.5))


def with_a_penalty(x):
    with pyro.plate("data", len(x)):
        pyro.sample("z", dist.Normal(x * pyro.param("gain", torch.tensor(0.5)), 0.5**0.5))
        pyro.factor("penalty", 100 * pyro.param("gain") ** 2, has_rsample=True)
        pyro.sample("echo", dist.Normal(pyro.param("gain"), 1.0), obs=x)


@pytest.mark.parametrize(
    "programs",
    [
        (poutine.scale(plain_model, 0.1), poutine.scale(exact_guide, 0.1)),
        (poutine.scale(plain_model, 3.0), exact_guide),
        (plain_model, with_a_penalty),
    ],
)
@pytest.mark.filterwarnings("ignore:Found")
def test_a_scale_or_a_guides_factor_counts_in_training_and_not_in_a_score(programs):
    pair, x = ppl.from_pyro(*programs), X[:4]
    many = {"num_particles": 50_000, "vectorize_particles": True, "max_plate_nesting": 1}
    with pyro.get_param_store().scope():
        pyros = Trace_ELBO(**many).loss(*programs, x)
    assert ppl.ELBO(**many).loss(*pair, x) == pytest.approx(pyros, rel=0.01)
    run, exact = ppl.Run(*pair), stats.norm(0, 2**0.5).logpdf(x)
    for estimator in ("is", "ais"):
        table = run.evaluate(x, estimator=estimator, **QUIET).per_document
        assert table.log_likelihood.tolist() == pytest.approx(exact, abs=0.01)
        assert table.elbo.tolist() == pytest.approx(exact, abs=1e-4)
    assert list(run.posterior(x)) == ["z"]
    ppl.fit(*pair, X, steps=60, valid_size=0, learning_rate=0.05, **QUIET)
    assert (pair[1].params()["gain"] < 0.1) == (programs[1] is with_a_penalty)


@pytest.mark.parametrize(
    ("how", "objective"),
    [("parallel", TraceEnum_ELBO), ("sequential", TraceEnum_ELBO), ("parallel", lambda: None)],
)
def test_a_guide_that_enumerates_trains_validates_and_scores(how, objective):
    mixture, x = Mixture(), 1.5 * X - 2
    model, guide = ppl.from_pyro(mixture.model, config_enumerate(mixture.guide, how), plate="data")
    ppl.check_guide(model, guide, x[:4])
    options = {"steps": 120, "learning_rate": 0.1, "objective": objective()}
    run = ppl.fit(model, guide, x, **options, **QUIET)
    assert run.history[-1]["split"] == "valid"
    x = torch.tensor([-3.0, -0.2, 0.3, 2.0])
    scores = run.evaluate(x, particles=2000, **QUIET).per_document
    assert scores.log_likelihood.tolist() == pytest.approx(mixture.exact(x), abs=0.05)
    assert scores.elbo.tolist() == pytest.approx(mixture.exact(x), abs=0.1)
    for method in ("guide", "ais") if how == "parallel" else ["guide"]:
        estimator = {"guide": "is", "ais": "ais"}[method]
        assert log_p(run, x, estimator=estimator) == pytest.approx(mixture.exact(x), abs=0.15)
        shares = run.posterior(x, method=method, draws=500, **QUIET)["y"].mean
        assert shares.numpy() == pytest.approx(special.softmax(mixture.joint(x), 1), abs=0.15)


@pytest.mark.parametrize("which", ["model", "guide", "guide, silently"])
def test_a_program_that_does_not_broadcast_is_scored_one_particle_at_a_time(which):
    def model(x):
        with pyro.plate("data", len(x)):
            u = pyro.sample("u", dist.Normal(0.0, 1.0))
            z = pyro.sample("z", dist.Normal(u.view(len(x)) if which == "model" else u, 1.0))
            pyro.sample("x", dist.Normal(z, 1.0), obs=x)

    def guide(x):
        with pyro.plate("data", len(x)):
            u = pyro.sample("u", dist.Normal(x / 3, (2 / 3) ** 0.5))
            if which != "model":
                u = u.view(len(x)) if which == "guide" else u.flatten()[: len(x)]
            pyro.sample("z", dist.Normal((u + x) / 2, 0.5**0.5))

    run, x = ppl.Run(*ppl.from_pyro(model, guide)), X[:3]
    assert not ppl.check_guide(run.model, run.guide, x).vectorized
    for options in ({}, {"estimator": "ais"}, {"refine": 2}):
        assert log_p(run, x, **options) == pytest.approx(stats.norm(0, 3**0.5).logpdf(x), abs=0.05)
    assert run.posterior(x)["z"].mean.tolist() == pytest.approx(2 * x / 3, abs=0.25)
    assert run.embed(x)[:, 0] == pytest.approx(x / 3)


def test_a_guide_with_no_variance_can_be_refined():
    def guide(x):
        with pyro.plate("data", len(x)):
            pyro.sample("z", dist.StudentT(2.0, x / 2, 0.7))

    found = log_p(ppl.Run(*ppl.from_pyro(plain_model, guide)), X[:2], refine=5, particles=500)
    assert found == pytest.approx(stats.norm(0, 2**0.5).logpdf(X[:2]), abs=0.15)


# ArviZ


def test_arviz_gets_the_data_the_likelihood_and_replicas():
    x = X[:5]
    found = ppl.Run(*ppl.from_pyro(plain_model, exact_guide)).posterior(x, draws=400)
    data, z = found.to_arviz(), found["z"].draws.numpy()
    assert data.observed_data.x.values.tolist() == x.tolist()
    assert data.log_likelihood.x.values[0] == pytest.approx(stats.norm(z).logpdf(x), abs=1e-4)
    noise = data.posterior_predictive.x.values[0] - z
    assert stats.kstest(noise.ravel(), "norm").pvalue > 0.001
    assert arviz.plot_ppc(data, num_pp_samples=5).lines
    plt.close("all")
    assert pickle.loads(pickle.dumps(found)).to_arviz().groups() == ["posterior"]


def test_arviz_gets_a_chains_steps_end_to_end_without_the_padding():
    run = ppl.Run(*chain(collate=partial(padded, width=8)))
    found = run.posterior(SEQUENCES, draws=7)
    data, x = found.to_arviz(), torch.cat(SEQUENCES)
    assert data.observed_data.x.values.tolist() == x.tolist()
    assert data.posterior_predictive.x.shape == data.posterior.z.shape == (1, 7, len(x))
    exact = stats.norm(found["z"].draws[1], NOISE).logpdf(SEQUENCES[1]).sum(1)
    assert data.log_likelihood.x.values[0, :, 1] == pytest.approx(exact, abs=1e-4)


def test_a_posterior_gives_no_likelihood_under_later_weights():
    def model(x):
        plain_model(x - pyro.param("shift", torch.zeros(())))

    pair = ppl.from_pyro(model, exact_guide)
    found = ppl.Run(*pair).posterior(X[:2])
    ppl.fit(*pair, X, steps=2, valid_size=0, **QUIET)
    with pytest.warns(UserWarning, match="weights have changed"):
        assert found.to_arviz().groups() == ["posterior"]
