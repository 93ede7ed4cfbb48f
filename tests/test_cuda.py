"""On a GPU, each ability gives what it gives on the CPU, or the exact answer."""

import copy

import pyro
import pytest
import torch

import ppl_models as ppl
from helpers import SMALL_GUIDE, batch_of, same_weights, shake, snapshot, stories
from ppl_models.guides import Exact, Flow, LowRank, MeanField, Structured
from ppl_models.infer.traces import run_sites

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
    pytest.mark.filterwarnings("ignore:.*had not ended"),
]
GUIDES = [MeanField, Structured, LowRank, Flow]
QUIET = {"progress": False, "device": "cuda"}


@pytest.mark.parametrize("guide_class", GUIDES)
@pytest.mark.parametrize("preset", ["topics", "paper"])
def test_densities_and_gradients_are_the_cpus(make_pair, guide_class, preset):
    model, _ = make_pair(preset=preset, conditional=True)
    pair = torch.nn.ModuleList([model, guide_class(model, **SMALL_GUIDE)])
    shake(*pair)
    texts, titles = stories(3), ["A", "A long title", "B"]
    drawn = run_sites(pair[1], batch_of(model, texts, titles))
    found = []
    for device in ("cpu", "cuda"):
        model, guide = moved = copy.deepcopy(pair).to(device)
        latents = {name: site["value"].detach().to(device) for name, site in drawn.items()}
        batch = batch_of(model, texts, titles)
        p, q = (
            pyro.poutine.trace(pyro.condition(each, latents)).get_trace(batch).log_prob_sum()
            for each in (model, guide)
        )
        (p - q).backward()
        slope = torch.cat([w.grad.flatten() for w in moved.parameters() if w.grad is not None])
        found.append((p.item(), q.item(), slope.cpu()))
    (p, q, slope), on_gpu = found
    assert on_gpu[:2] == pytest.approx((p, q), rel=1e-3)
    assert (on_gpu[2] - slope).norm() < 0.01 * slope.norm()


@pytest.mark.parametrize("guide_class", GUIDES)
@pytest.mark.parametrize("preset", ["topics", "paper"])
def test_a_run_trains_scores_steers_and_opens_on_the_cpu(make_pair, tmp_path, guide_class, preset):
    model, _ = make_pair(preset=preset, clusters=2)
    texts, guide = stories(60), guide_class(model, **SMALL_GUIDE)
    settings = {"steps": 30, "learning_rate": 3e-3, "valid_every": 10, "out": tmp_path / "run"}
    run = ppl.fit(model, guide, texts[8:], **settings, **QUIET)
    losses = [r["loss"] for r in run.history if (r["stage"], r["split"]) == ("decoder", "train")]
    assert model.device.type == "cuda"
    assert sum(losses[-5:]) < 0.8 * sum(losses[:5])
    on_cpu = ppl.load(tmp_path / "run", device="cpu")
    wanted = on_cpu.evaluate(texts[:8], particles=256).perplexity
    for options in ({}, {"estimator": "smc"}, {"refine": 3}):
        found = run.evaluate(texts[:8], particles=256, **options).perplexity
        assert found == pytest.approx(wanted, rel=0.03)
    z_t = on_cpu.posterior(texts[:2]).z_t.mean
    assert (run.posterior(texts[:2]).z_t.mean - z_t).abs().max() < 0.5
    assert run.clusters(texts[:2]).sum(1).tolist() == pytest.approx([1, 1])
    assert run.generate(like=texts[:3], seed=1) == run.generate(like=texts[:3], seed=1)
    assert len(run.interpolate(*texts[:2], n=3) + run.rewrite(texts[0], 0, n=2)) == 5


def test_the_plain_decoder_scores_and_writes_as_on_the_cpu(make_pair, tmp_path):
    ppl.fit(*make_pair(ppl.LM), stories(40), steps=20, out=tmp_path / "run", **QUIET)
    one, other = (ppl.load(tmp_path / "run", device=device) for device in ("cpu", "cuda"))
    texts = stories(4, seed=1)
    assert other.evaluate(texts).perplexity == pytest.approx(one.evaluate(texts).perplexity, 1e-4)
    greedy = {"temperature": 0, "max_length": 12}
    assert other.generate(**greedy) == one.generate(**greedy)


def test_a_run_goes_on_from_one_device_to_the_other(make_pair, tmp_path):
    for steps, device in ((2, "cuda"), (4, "cpu"), (6, "cuda")):
        settings = {"steps": steps, "device": device, "resume": steps > 2, "topic_steps": 3}
        run = ppl.fit(*make_pair(), stories(20), out=tmp_path / "run", rate=5, **settings)
    taken = [r["step"] for r in run.history if (r["stage"], r["split"]) == ("decoder", "train")]
    assert taken == [1, 2, 3, 4, 5, 6]


def test_a_frozen_model_stays_as_it_is(make_pair):
    model, _ = make_pair(shaken=True)
    before = snapshot(model.cuda())
    guide = Structured(model, **SMALL_GUIDE)
    ppl.fit(model, guide, stories(20), steps=3, objective="iwae", freeze_model=True, **QUIET)
    assert same_weights(before, snapshot(model))


@pytest.mark.parametrize("estimator", ["is", "smc"])
def test_the_estimators_find_the_exact_value(estimator):
    model = ppl.LinearGaussian().cuda()
    documents = model.sample(6)
    batch, exact = model.collate(documents), model.log_likelihood(documents).cpu()
    found = ppl.estimate(model, Exact(model), batch, particles=4000, estimator=estimator)
    assert found.log_likelihood.tolist() == pytest.approx(exact.tolist(), abs=0.15)
