"""The models are ordinary Pyro programs."""

import copy

import pyro
import pytest
import torch
from pyro.infer import SVI, Predictive, TraceMeanField_ELBO
from pyro.infer.inspect import get_model_relations

import ppl_models as ppl
from helpers import batch_of, same_weights, snapshot, stories

TEXTS = [
    "A dog finds a boat. The cat paints the map. A dog follows a boat.",
    "The cat finds a boat.",
]


def stock_svi(model, guide):
    return SVI(model, guide, pyro.optim.Adam({"lr": 3e-3}), TraceMeanField_ELBO())


def test_sites_and_shapes(make_pair):
    model, guide = make_pair()
    batch = batch_of(model, TEXTS)
    for program in (model, guide):
        nodes = pyro.poutine.trace(program).get_trace(batch).nodes
        assert (nodes["z_t"]["fn"].batch_shape, nodes["z_t"]["fn"].event_shape) == ((2,), (3,))
        assert (nodes["z"]["fn"].batch_shape, nodes["z"]["fn"].event_shape) == ((2,), (3, 2))
        assert [frame.name for frame in nodes["z"]["cond_indep_stack"]] == ["documents"]
    assert pyro.poutine.trace(model).get_trace(batch).observation_nodes == ["tokens"]


@pytest.mark.parametrize(("model_class", "linked"), [(ppl.HTHVAE, True), (ppl.HTVAE, False)])
def test_only_hthvae_links_a_sentence_to_the_one_before(make_pair, model_class, linked):
    model, _ = make_pair(model_class, shaken=True)
    z_t, z = torch.randn(2, 3, requires_grad=True), torch.randn(2, 3, 2, requires_grad=True)
    trace = pyro.poutine.trace(pyro.condition(model, {"z_t": z_t})).get_trace(
        batch_of(model, TEXTS)
    )
    third = trace.nodes["z"]["fn"].conditionals(z).mean[0, 2].sum()
    by_z_t, by_z = torch.autograd.grad(third, [z_t, z], materialize_grads=True)
    assert by_z_t.any(1).tolist() == [True, False]
    assert by_z[0].any(1).tolist() == [False, linked, False]


@pytest.mark.parametrize(("preset", "latents"), [("topics", ["z_t", "z"]), ("paper", ["z"])])
def test_render_model_shows_the_graph(make_pair, preset, latents):
    model, _ = make_pair(preset=preset)
    batch = batch_of(model, TEXTS)
    parents = get_model_relations(model, (batch,))["sample_sample"]
    assert parents == {"z_t": [], "z": ["z_t"], "tokens": latents}
    source = pyro.render_model(model, (batch,), render_distributions=True).source
    assert all(part in source for part in ("z_t -> z", "z -> tokens", "documents", "MarkovChain"))


@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize("from_guide", [False, True])
def test_predictive_draws_the_latents(make_pair, parallel, from_guide):
    model, guide = make_pair(shaken=True)
    batch = batch_of(model, TEXTS)
    options = {"num_samples": 400, "return_sites": ["z_t", "z"], "parallel": parallel}
    draws = Predictive(model, guide=guide if from_guide else None, **options)(batch)
    assert draws["z"].shape == (400, 2, 3, 2)
    wanted = pyro.poutine.trace(guide if from_guide else model).get_trace(batch).nodes["z_t"]["fn"]
    assert ((draws["z_t"].mean(0) - wanted.mean).abs() < 4 * wanted.stddev / 20).all()


@pytest.mark.parametrize("conditional", [False, True])
@pytest.mark.parametrize("preset", ["topics", "paper"])
def test_stock_svi_trains_every_parameter(make_pair, conditional, preset):
    model, guide = make_pair(conditional=conditional, preset=preset)
    corpus = ppl.Corpus(stories(32), ["A title"] * 32)
    before = [snapshot(model), snapshot(guide)]
    svi = stock_svi(model, guide)
    losses = [sum(map(svi.step, model.batches(corpus, size=8, seed=epoch))) for epoch in range(8)]
    assert losses[-1] < 0.7 * losses[0]
    for module, weights in zip((model, guide), before, strict=True):
        assert not [
            name for name, now in module.named_parameters() if torch.equal(now, weights[name])
        ]
    assert model.decoder.lm.head.weight is model.decoder.lm.embedding.weight


@pytest.mark.parametrize("copied", [False, True])
@pytest.mark.parametrize("with_fit", [False, True])
def test_two_models_both_train_and_do_not_touch_each_other(make_pair, with_fit, copied):
    def train(model, guide):
        pyro.set_rng_seed(1)
        if with_fit:
            ppl.fit(model, guide, stories(8), steps=2, progress=False)
        else:
            stock_svi(model, guide).step(batch_of(model, TEXTS))
        return snapshot(torch.nn.ModuleList([model, guide]))

    first = make_pair()
    first[0](batch_of(first[0], TEXTS))  # it is in Pyro's store before the second exists
    second = copy.deepcopy(first) if copied else make_pair()
    start = snapshot(torch.nn.ModuleList(second))
    trained = train(*first)
    assert not same_weights(trained, start)
    assert same_weights(snapshot(torch.nn.ModuleList(second)), start)
    assert same_weights(train(*second), trained)
    assert same_weights(snapshot(torch.nn.ModuleList(first)), trained)


def test_a_replaced_part_trains(make_pair):
    model, guide = make_pair()
    svi, batch = stock_svi(model, guide), batch_of(model, TEXTS)
    svi.step(batch)
    model.transition = copy.deepcopy(model.transition)
    before = snapshot(model.transition)
    svi.step(batch)
    assert not same_weights(snapshot(model.transition), before)
