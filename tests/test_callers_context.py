"""A call gives the same result under any mode of gradients, under autocast, and beside threads."""

import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from pyro.distributions import Normal
from torch import nn

import ppl_models as ppl
from helpers import SMALL, SMALL_GUIDE, blobs, same_weights, shake, snapshot, stories
from ppl_models import analysis, isolation
from ppl_models.guides import GMVAEGuide, Laplace, MeanField
from ppl_models.isolation import isolated, make_ordinary, ordinary_batch
from ppl_models.seeding import seeded

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CONTEXTS = {
    "inference mode": torch.inference_mode,
    "no gradients": torch.no_grad,
    "autocast": partial(torch.autocast, "cpu", torch.bfloat16),
}
CPU, QUIET = torch.device("cpu"), {"progress": False}
ANNEALED = {"estimator": "ais", "particles": 2, "temperatures": 2}
TEXTS, VECTORS = stories(24), blobs(40)[0]
CORPUS = ppl.Corpus.from_pandas(pd.DataFrame({"text": TEXTS, "side": ["a", "b"] * 12}))
PATIENCE = 600  # seconds after which a thread counts as stuck


def build(decoder, bert):
    with seeded(0, CPU):
        text, toy = ppl.HTHVAE(decoder, clusters=2, **SMALL), ppl.LinearGaussian(2)
        gmvae = ppl.GMVAE(8, components=2, hidden=8)
        runs = SimpleNamespace(
            text=ppl.Run(text, MeanField(text, **SMALL_GUIDE)),
            toy=ppl.Run(toy, MeanField(toy, **SMALL_GUIDE)),
            gmvae=ppl.Run(gmvae, GMVAEGuide(gmvae)),
            bert=ppl.Run(ppl.NoRBERT(bert, hidden=8, components=2)),
            documents=toy.sample(2, sentences=(1, 2)),
            decoder=decoder,
        )
        shake(runs.text.model, runs.text.guide)
    return runs


@pytest.fixture(scope="module")
def runs(decoder, bert):
    return build(decoder, bert)


def estimate(runs, run):
    batch = run.model.collate(TEXTS[:1] if run is runs.text else runs.documents)
    with seeded(0, CPU):
        return ppl.estimate(run.model, run.guide, batch, refine=1, **ANNEALED)


def compare(runs):
    toy = runs.toy.model
    guides = {"own": runs.toy.guide, "laplace": Laplace(toy)}
    table = ppl.compare(toy, guides, runs.documents, particles=2, refine=1, **QUIET)
    return table.drop(columns="seconds")


def fit(runs, precision):
    with seeded(0, CPU):
        model = ppl.HTHVAE(runs.decoder, **SMALL)
        guide = MeanField(model, **SMALL_GUIDE)
    settings = {"steps": 3, "topic_steps": 1, "precision": precision, "device": "cpu"}
    ppl.fit(model, guide, TEXTS, valid=stories(1, seed=1), **settings, **QUIET)
    return snapshot(model), snapshot(guide)


def add_layer(runs):
    with seeded(0, CPU):
        network = nn.Sequential(nn.Linear(8, 4), nn.Linear(4, 2))
    layer = ppl.add_layer(network, "0", [VECTORS], steps=2, components=2, hidden=8, **QUIET)
    return layer.freeze, layer.log_density([VECTORS[:3]]).tokens


CALLS = {
    "evaluate": lambda r: r.text.evaluate(TEXTS[:1], refine=1, **ANNEALED, **QUIET).per_document,
    "smc": lambda r: r.text.evaluate(TEXTS[:1], estimator="smc", particles=2, **QUIET).per_document,
    "small model": lambda r: r.toy.evaluate(r.documents, **ANNEALED, **QUIET).per_document,
    "vectors": lambda r: r.gmvae.evaluate(VECTORS, particles=2, **QUIET).per_document,
    "estimate": lambda r: estimate(r, r.toy),
    "estimate of text": lambda r: estimate(r, r.text),
    "posterior": lambda r: r.text.posterior(TEXTS[:2]).z_t,
    "annealed posterior": lambda r: r.toy.posterior(r.documents[:1], method="ais", **QUIET).z_t,
    "compare": compare,
    "check_guide": lambda r: ppl.check_guide(
        r.toy.model, r.toy.guide, r.toy.model.collate(r.documents)
    ),
    "embed": lambda r: r.text.embed(TEXTS[:3]),
    "clusters": lambda r: r.text.clusters(TEXTS[:2]),
    "generate": lambda r: r.text.generate(like=TEXTS[:2], max_length=6, seed=0),
    "interpolate": lambda r: r.text.interpolate(*TEXTS[:2], n=2, max_length=6, seed=0),
    "direction": lambda r: r.text.direction(TEXTS[:1], TEXTS[1:2]),
    "sample": lambda r: (r.gmvae.sample(2, seed=0), r.gmvae.reconstruct(VECTORS, seed=0)),
    "impute": lambda r: r.bert.impute(["The [MASK] paints."], top=2, **QUIET),
    "holes": lambda r: r.bert.evaluate(TEXTS[:3], **QUIET).per_document,
    "collapse": lambda r: analysis.collapse(r.text, TEXTS[:3], **QUIET),
    "surprise": lambda r: analysis.surprise(r.text, TEXTS[:2]),
    "bracket": lambda r: analysis.bracket(r.toy, r.documents, particles=2, temperatures=2, **QUIET),
    "guide_quality": lambda r: analysis.guide_quality(r.toy, r.documents, refine=1, **QUIET),
    "topics": lambda r: analysis.topics(r.text, CORPUS, k=2).table,
    "contrast": lambda r: analysis.contrast(r.text, CORPUS, by="side", a="a", b="b").table,
    "outliers": lambda r: analysis.outliers(r.text, CORPUS).table,
    "components": lambda r: analysis.components(r.gmvae, VECTORS),
    "fit": partial(fit, precision="float32"),
    "fit in 16 bits": partial(fit, precision="bfloat16"),
    "add_layer": add_layer,
}


def plain(result):
    """As containers and arrays, which NumPy compares exactly."""
    if dataclasses.is_dataclass(result):
        return {each.name: plain(getattr(result, each.name)) for each in dataclasses.fields(result)}
    if isinstance(result, pd.DataFrame):
        return result.to_dict("list")
    if isinstance(result, dict):
        return {name: plain(each) for name, each in result.items()}
    if isinstance(result, list | tuple):
        return [plain(each) for each in result]
    if isinstance(result, torch.Tensor):
        return str(result.dtype), result.double().numpy()
    return result


def state():
    """What a call must leave as it was."""
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.autograd.is_multithreading_enabled(),
        torch.get_default_dtype(),
        torch.backends.cudnn.enabled,
        pyro.distributions.is_validation_enabled(),
        torch.get_rng_state().tolist(),
    )


@pytest.fixture(scope="module")
def wanted(runs):
    return {name: plain(call(runs)) for name, call in CALLS.items()}


@pytest.mark.slow
@pytest.mark.parametrize("context", CONTEXTS)
@pytest.mark.parametrize("name", CALLS)
def test_a_context_changes_no_result(runs, wanted, name, context):
    with CONTEXTS[context]():
        before = state()
        found = CALLS[name](runs)
        assert state() == before
    np.testing.assert_equal(plain(found), wanted[name])


@pytest.mark.slow
def test_threads_change_no_result(runs, wanted):
    names, before = [name for name in CALLS for _ in range(2)], state()
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda name: CALLS[name](runs), names))
    assert state() == before
    for name, result in zip(names, found, strict=True):
        np.testing.assert_equal(plain(result), wanted[name], err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize("context", ["inference mode", "autocast"])
def test_a_run_that_was_loaded_in_a_context_is_like_any_other(runs, tmp_path, context):
    def load():
        return SimpleNamespace(**{e.name: ppl.load(e, device="cpu") for e in tmp_path.iterdir()})

    runs.text.save(tmp_path / "text"), runs.bert.save(tmp_path / "bert")
    with CONTEXTS[context]():
        loaded = load()
    assert not any(each.is_inference() for each in loaded.text.model.parameters())
    for name in ("evaluate", "impute"):
        np.testing.assert_equal(plain(CALLS[name](loaded)), plain(CALLS[name](load())))


@pytest.mark.slow
@pytest.mark.parametrize("context", ["inference mode", "autocast"])
def test_a_model_that_was_built_in_a_context_is_like_any_other(make_pair, bert, context):
    def scores(context):
        with context():
            run, filler = ppl.Run(*make_pair()), ppl.Run(ppl.NoRBERT(bert, layer="none"))
        built = SimpleNamespace(text=run, bert=filler)
        return plain([CALLS[name](built) for name in ("evaluate", "holes")])

    np.testing.assert_equal(scores(CONTEXTS[context]), scores(nullcontext))


class Recurrent(nn.Module):
    """It has a GRU, tied weights, a buffer and a plain tensor, all of which autograd saves."""

    def __init__(self):
        super().__init__()
        self.gru, self.one, self.other = nn.GRU(2, 2), nn.Linear(2, 2), nn.Linear(2, 2)
        self.other.weight = self.one.weight
        self.register_buffer("gain", torch.full([2], 2.0))
        self.scale = torch.ones(2)

    def collate(self, documents):
        return torch.stack(documents)

    def forward(self, batch):
        with pyro.plate("documents", len(batch)):
            h = pyro.sample("h", Normal(torch.zeros(2), 1.0).to_event(1))
            state = self.gru(h.reshape(1, -1, 2))[0].reshape(h.shape)
            loc = self.other(self.one(state)) * self.gain * batch.sign()
            pyro.sample("x", Normal(loc, self.scale).to_event(1), obs=batch)


class Linear(nn.Module):
    def __init__(self):
        super().__init__()
        self.loc = nn.Linear(2, 2)

    def forward(self, batch):
        with pyro.plate("documents", len(batch)):
            pyro.sample("h", Normal(self.loc(batch), 1.0).to_event(1))


def own_pair_and_batch(context):
    torch.manual_seed(0)
    with context():
        return Recurrent(), Linear(), torch.randn(3, 2)


def draw_from_laplace(model, _, batch):
    return pyro.poutine.trace(Laplace(model)).get_trace(batch[:1]).nodes["h"]["value"].detach()


def train(model, guide, batch):
    ppl.fit(model, guide, list(batch), steps=2, valid_size=0, device="cpu", **QUIET)
    assert model.other.weight is model.one.weight
    return snapshot(model)


@pytest.mark.parametrize(
    "use",
    [partial(ppl.estimate, refine=1, **ANNEALED), ppl.check_guide, draw_from_laplace, train],
    ids=["estimate", "check_guide", "laplace", "fit"],
)
def test_a_pair_and_a_batch_that_were_made_in_inference_mode_work(use):
    expected = plain(use(*own_pair_and_batch(nullcontext)))
    np.testing.assert_equal(plain(use(*own_pair_and_batch(torch.inference_mode))), expected)
    made = own_pair_and_batch(torch.inference_mode)
    with torch.inference_mode():
        np.testing.assert_equal(plain(use(*made)), expected)


def test_a_batch_is_copied_only_if_it_is_from_inference_mode():
    part = dataclasses.make_dataclass("Part", ["x"], slots=True)
    with torch.inference_mode():
        batch = SimpleNamespace(parts=[{"a": part(torch.ones(2))}], y=VECTORS)
    copy = ordinary_batch(batch)
    assert batch.parts[0]["a"].x.is_inference() and not copy.parts[0]["a"].x.is_inference()
    assert copy.y is VECTORS and ordinary_batch(copy) is copy


def test_a_pyro_module_from_inference_mode_keeps_its_weights_and_constraints():
    with torch.inference_mode():
        module = pyro.nn.PyroModule()
        module.scale = pyro.nn.PyroParam(torch.ones(2), pyro.distributions.constraints.positive)
    before = snapshot(module)
    make_ordinary(module)
    (module.scale**2).sum().backward()
    assert same_weights(snapshot(module), before)
    assert module.scale_unconstrained.grad.tolist() == [2, 2]


def test_a_layer_serves_several_threads():
    network = nn.Sequential(nn.Linear(8, 4))
    ppl.add_layer(network, "0", [VECTORS], steps=2, components=2, hidden=8, **QUIET)
    with ThreadPoolExecutor(4) as pool:
        shapes = {each.shape for each in pool.map(network, [VECTORS] * 200)}
    assert shapes == {(40, 4)}


def test_another_thread_can_score_between_the_steps_of_a_training(runs):
    def score(_=None):
        return runs.toy.evaluate(runs.documents, particles=2, estimator="is", **QUIET).elbo

    model, guide, batch = own_pair_and_batch(nullcontext)
    found = []
    with ThreadPoolExecutor(1) as pool:
        callbacks = [lambda _: found.append(pool.submit(score).result(PATIENCE))]
        ppl.fit(model, guide, list(batch), steps=2, valid_size=0, callbacks=callbacks, **QUIET)
    assert found == [score()] * 2


def test_a_call_does_nothing_while_another_thread_has_the_turn():
    """That thread may have changed torch's default dtype, or opened a scope of Pyro's store."""
    model, guide, batch = own_pair_and_batch(nullcontext)
    run, documents, seen = ppl.Run(model, guide), list(batch), set()
    calls = [
        partial(run.evaluate, documents, particles=2, estimator="is", **QUIET),
        partial(run.posterior, documents),
        partial(run.embed, documents),
        partial(ppl.compare, model, {"own": guide}, documents, particles=2, **QUIET),
        partial(analysis.collapse, run, documents, **QUIET),
        partial(analysis.guide_quality, run, documents, refine=1, **QUIET),
        partial(ppl.fit, model, guide, documents, steps=1, valid_size=0, **QUIET),
    ]

    def collate(documents):
        seen.add(pool.submit(lock_is_free).result(PATIENCE))
        return torch.stack(documents)

    def lock_is_free():
        if is_free := isolation._lock.acquire(blocking=False):
            isolation._lock.release()
        return is_free

    model.collate = collate
    with ThreadPoolExecutor(1) as pool:
        for call in calls:
            seen.clear()
            call()
            assert seen == {False}, call.func


def test_an_error_ends_a_threads_turn(runs):
    with pytest.raises(ppl.InputError), torch.inference_mode():
        analysis.surprise(runs.gmvae, VECTORS)
    other = threading.Thread(target=isolated()(lambda: None), daemon=True)
    other.start()
    other.join(PATIENCE)
    assert not other.is_alive() and torch.is_grad_enabled()
