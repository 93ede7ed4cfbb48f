"""On a GPU, each ability gives what it gives on the CPU, or the exact answer."""

import copy
import subprocess
import sys
from functools import partial

import pyro
import pytest
import torch
from gpu_cases import RNN_USES, RNNS, grouped_decoder, recurrent_pair

import ppl_models as ppl
from helpers import SMALL_GUIDE, batch_of, blobs, same_weights, shake, snapshot, stories
from ppl_models.guides import DocumentGuide, Exact, Flow, GMVAEGuide, LowRank, MeanField, Structured
from ppl_models.infer.traces import run_sites

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
    pytest.mark.filterwarnings("ignore:.*had not ended"),
]
GUIDES = [MeanField, Structured, LowRank, Flow]
QUIET = {"progress": False, "device": "cuda"}
NCCL_SCRIPT = """
import os, sys, torch
import ppl_models as ppl

decoder, texts, out = sys.argv[1:]
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.distributed.init_process_group("nccl")
corpus = ppl.Corpus.read(texts)
print(ppl.fit(ppl.LM(decoder), None, corpus, steps=3, out=out).evaluate(corpus).perplexity)
"""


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


@pytest.mark.parametrize("model_class", [ppl.Optimus, ppl.HVAE, ppl.ARAE])
def test_a_baseline_trains_and_writes_as_on_the_cpu(decoder, tmp_path, model_class):
    model = model_class(decoder)
    guide = None if model_class is ppl.ARAE else DocumentGuide(model, encoder="cnn")
    run = ppl.fit(model, guide, stories(40), steps=20, out=tmp_path / "run", **QUIET)
    codes, greedy = torch.randn(2, model.code_dim), {"temperature": 0, "max_length": 4}
    on_cpu = ppl.load(tmp_path / "run", device="cpu")
    assert run.decode(codes, **greedy) == on_cpu.decode(codes, **greedy)
    assert guide is None or run.evaluate(["A boat."], refine=2).perplexity > 1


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


@pytest.mark.parametrize("use", RNN_USES)
@pytest.mark.parametrize("rnn", RNNS)
def test_a_users_rnn_gives_gradients_in_evaluation_mode(rnn, use):
    use(*recurrent_pair(rnn, "cuda"))
    assert torch.backends.cudnn.enabled


@pytest.mark.parametrize("rnn", RNNS)
def test_annealing_through_an_rnn_agrees_with_sampling_on_the_cpu(rnn):
    found = ppl.estimate(*recurrent_pair(rnn, "cuda"), estimator="ais", particles=256)
    wanted = ppl.estimate(*recurrent_pair(rnn, "cpu"), estimator="is", particles=20_000)
    assert found.log_likelihood.tolist() == pytest.approx(wanted.log_likelihood.tolist(), abs=0.2)


def test_grouped_queries_take_less_memory_than_one_layers_attention_weights(tmp_path):
    folder = grouped_decoder(tmp_path, max_position_embeddings=8192)
    run, text = ppl.Run(ppl.LM(folder)), [" ".join(stories(250))]
    wanted = run.evaluate(text)
    assert wanted.documents == 1 and wanted.tokens > 3000
    run.model.cuda()
    run.evaluate(["A boat."])  # so that cuBLAS has its workspace
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    assert run.evaluate(text).perplexity == pytest.approx(wanted.perplexity, rel=1e-3)
    assert torch.cuda.max_memory_allocated() - before < 4 * 4 * wanted.tokens**2  # 4 heads


@pytest.mark.parametrize("context", [torch.inference_mode, partial(torch.autocast, "cuda")])
def test_the_callers_context_changes_no_score(make_pair, context):
    model, guide = make_pair(shaken=True)
    run, texts = ppl.Run(model.cuda(), guide), stories(2)
    wanted = run.evaluate(texts).log_likelihood
    with context():
        assert run.evaluate(texts).log_likelihood == pytest.approx(wanted, rel=1e-5)


def test_a_checkpointed_layer_trains_without_waiting_for_itself(bert):
    """The backward pass runs the layer again, which must be in the thread that has the turn."""
    model = ppl.NoRBERT(bert, layer=2, hidden=8, components=2)
    settings = {"steps": 2, "gmvae_steps": 2, "gradient_checkpointing": True}
    assert ppl.fit(model, None, stories(30), **settings, **QUIET).history[-1]["step"] == 2


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_two_gpus_score_and_train_under_a_scripts_nccl_group(decoder, tmp_path):
    (script := tmp_path / "script.py").write_text(NCCL_SCRIPT)
    (texts := tmp_path / "texts.txt").write_text("\n".join(stories(40)))
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    launch += ["--standalone", "--local-addr", "127.0.0.1"]
    printed = subprocess.check_output([*launch, script, decoder, texts, tmp_path / "run"])
    wanted = ppl.load(tmp_path / "run", device="cpu").evaluate(ppl.Corpus.read(texts)).perplexity
    assert float(printed.split()[-1]) == pytest.approx(wanted, rel=1e-3)


@pytest.mark.parametrize("objective", ["elbo", "components"])
def test_a_gmvae_finds_the_clusters_and_scores_as_on_the_cpu(tmp_path, objective):
    (x, labels), model = blobs(1000), ppl.GMVAE(8, components=4, hidden=16)
    settings = {"steps": 30, "objective": objective, "out": tmp_path / "run"}
    run = ppl.fit(model, GMVAEGuide(model), x[100:], **settings, **QUIET)
    found = run.clusters(x[:100]).argmax(1).tolist()
    assert len({*found}) == len({*zip(found, labels.tolist(), strict=False)}) == 4
    wanted = ppl.load(tmp_path / "run", device="cpu").evaluate(x[:100], particles=256)
    scores = run.evaluate(x[:100], particles=256)
    assert scores.log_likelihood == pytest.approx(wanted.log_likelihood, rel=0.01)
    assert run.sample(3).shape == run.reconstruct(x[:3]).shape == (3, 8)


def test_a_layer_follows_its_network_from_one_device_to_the_other():
    network = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Linear(16, 2)).cuda()
    x = blobs(500)[0].cuda()
    plain = network(x).cpu()
    ppl.add_layer(network, "0", x.split(64), steps=10, components=4, output="mean", **QUIET)
    on_gpu = network(x).cpu()
    assert 0 < (on_gpu - plain).norm() < 0.3 * plain.norm()
    torch.testing.assert_close(network.cpu()(x.cpu()), on_gpu, atol=1e-3, rtol=0)


@pytest.mark.parametrize("layer", [1, "top", "code", "states", "contexts"])
def test_an_imputer_trains_and_fills_as_on_the_cpu(bert, tmp_path, layer):
    texts, options = stories(130), {"layer": layer, "hidden": 8, "components": 2}
    is_bert = layer in (1, "top")
    model = ppl.NoRBERT(bert, **options) if is_bert else ppl.Seq2Seq(texts, **options)
    settings = {"steps": 20, "gmvae_steps": 5, "learning_rate": 3e-3, "out": tmp_path / "run"}
    runs = ppl.fit(model, None, texts[30:], **settings, **QUIET), ppl.load(tmp_path / "run")
    runs[1].model.cpu()
    ours, wanted = (run.evaluate(texts[:30], masking="medium", output="mean") for run in runs)
    assert ours.accuracy == pytest.approx(wanted.accuracy, abs=0.02)
    assert ours.explained_variance == pytest.approx(wanted.explained_variance, abs=0.02)
    ours, wanted = (
        [share for _, share in run.impute(["The [MASK]."], output="mean")[0].alternatives[0]]
        for run in runs
    )
    assert ours == pytest.approx(wanted, abs=0.01)
    assert len(runs[0].impute(texts[:2], masking="b1", samples=2, rewrite=True)) == 4
