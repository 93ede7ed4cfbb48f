"""What users' machines and global settings do differently, simulated on a CPU."""

import os
import subprocess
import sys
from contextlib import contextmanager
from unittest import mock

import pyro
import pytest
import torch
from gpu_cases import RNN_USES, RNNS, grouped_decoder, recurrent_pair
from pretend_device import pretend

import ppl_models as ppl
from helpers import SMALL, SMALL_GUIDE, blobs, stories
from ppl_models import analysis, processes
from ppl_models.guides import DocumentGuide, Exact, Flow, GMVAEGuide, LowRank, MeanField, Structured

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TEXTS, VECTORS = stories(14), blobs(60)[0].numpy()
QUIET, SHORT = {"progress": False}, {"max_length": 4}
LAYER = {"hidden": 8, "components": 2}


def fit(model, guide, data, folder, **settings):
    """Train, resume and load."""
    for steps in (1, 2):
        ppl.fit(model, guide, data, steps=steps, out=folder, resume=steps > 1, **QUIET, **settings)
    return ppl.load(folder)


def chain(networks, folder):
    model = ppl.HTHVAE(networks["decoder"], clusters=2, **SMALL)
    run = fit(model, Structured(model, **SMALL_GUIDE), TEXTS, folder, topic_steps=1, rate=2)
    for options in ({"particles": 25}, {"estimator": "smc", "particles": 3}, {"refine": 1}):
        run.evaluate(TEXTS[:2], **{"particles": 2} | options, **QUIET)
    run.generate(like=TEXTS[:2], shift=run.direction(TEXTS[:1], TEXTS[1:2]), top_p=0.9, **SHORT)
    run.interpolate(TEXTS[0], n=2, **SHORT), run.rewrite(TEXTS[0], 0, **SHORT)
    run.clusters(TEXTS[:2]), run.encode(TEXTS[:2], folder / "a.h5", **QUIET)
    analysis.collapse(run, TEXTS[:2], **QUIET), analysis.surprise(run, TEXTS[:2])
    return run


def paper(networks, folder):
    model = ppl.HTHVAE(networks["decoder"], preset="paper", conditional=True, **SMALL)
    corpus = ppl.Corpus(TEXTS, TEXTS)
    for guide in (LowRank(model, encoder="flat"), MeanField(model, encoder=networks["encoder"])):
        ppl.check_guide(model, guide, model.collate(corpus[:2]))
    run = fit(model, Flow(model, **SMALL_GUIDE), corpus, folder, objective="iwae", particles=2)
    run.generate(title="A dog", **SHORT), run.posterior(corpus[:1]).to_pandas()
    return run


def baselines(networks, folder):
    for model_class in (ppl.Optimus, ppl.HVAE, ppl.ARAE):
        options = {} if model_class is ppl.Optimus else {"lstm_width": 8}
        model, guide = model_class(networks["decoder"], **options), None
        if model_class is not ppl.ARAE:
            guide = DocumentGuide(model, encoder="cnn", **SMALL_GUIDE)
        run = ppl.fit(model, guide, TEXTS, steps=1, **QUIET)
        run.interpolate(*TEXTS[:2], n=2, **SHORT)
        if guide is not None:
            run.evaluate(TEXTS[:1], particles=2, **QUIET)
    return run


def vectors(networks, folder):
    model = ppl.GMVAE(8, condition_dim=8, **LAYER)
    run = fit(model, GMVAEGuide(model), data := ppl.Vectors(VECTORS, VECTORS), folder)
    run.evaluate(data, particles=2, **QUIET), run.sample(2, condition=VECTORS[:1])
    run.reconstruct(data), run.clusters(data), analysis.components(run, data)
    return run


def imputers(networks, folder):
    for model in (
        ppl.NoRBERT(networks["bert"], **LAYER),
        ppl.Seq2Seq(TEXTS, layer="states", lstm_width=8, **LAYER),
    ):
        run = ppl.fit(model, None, TEXTS, steps=1, gmvae_steps=1, **QUIET)
        run.evaluate(TEXTS[:2], **QUIET), run.impute(["A [MASK] paints."], top=2, **QUIET)
    return run


def linear_gaussian(networks, folder):
    model = ppl.LinearGaussian(2)
    documents = model.sample(4, sentences=(1, 2))
    run = ppl.fit(model, MeanField(model, **SMALL_GUIDE), documents, steps=1, **QUIET)
    ppl.compare(model, {"exact": Exact(model)}, model.sample(2), particles=2, **QUIET)
    return run


USES = [chain, paper, baselines, vectors, imputers, linear_gaussian]


@pytest.fixture
def networks(decoder, encoder, bert):
    return {"decoder": decoder, "encoder": encoder, "bert": bert}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize(("kind", "is_default"), [("mps", False), ("cuda", True)])
def test_tensors_stay_on_one_device_and_obey_its_rules(networks, tmp_path, use, kind, is_default):
    with pretend(kind, is_default) as faults:
        assert use(networks, tmp_path / "run").model.device.type == kind
    assert not faults, "\n".join(sorted(faults))


def test_the_pretended_device_finds_each_kind_of_fault():
    with pretend("mps") as faults:
        x = torch.ones(2, device="mps")
        x + torch.ones(2), x.double(), x.numpy(), torch.ones(3)[x.long()]
        torch.logspace(0, 1, 2, device="mps")
    assert len(faults) == 5


def test_the_pretended_gpu_finds_what_its_kernels_cannot_do():
    with pretend("cuda") as faults:
        x, gru = torch.ones(1, 4, 3, 2, device="cuda"), torch.nn.GRU(2, 2).cuda()
        gru(x[0]), torch.nn.functional.scaled_dot_product_attention(x, x, x)
        assert not faults
        gru.eval()(x[0])
        torch.nn.functional.scaled_dot_product_attention(x, x[:, :2], x[:, :2], enable_gqa=True)
    assert len(faults) == 2


@pytest.mark.parametrize("use", RNN_USES)
@pytest.mark.parametrize("rnn", RNNS)
def test_no_gradient_meets_cudnns_rnn_in_evaluation_mode(rnn, use):
    with pretend("cuda") as faults:
        use(*recurrent_pair(rnn, "cuda"))
    assert not faults, "\n".join(sorted(faults))
    assert torch.backends.cudnn.enabled


def test_our_own_recurrent_layers_keep_cudnn(make_pair):
    (model, guide), seen = make_pair(), set()
    model.register_forward_hook(lambda *_: seen.add(torch.backends.cudnn.enabled))
    ppl.Run(model, guide).generate(max_length=2)
    assert seen == {True}


def test_grouped_queries_give_the_cpus_numbers_in_linear_memory(tmp_path):
    def use(device):
        run = ppl.Run(ppl.LM(folder).to(device))
        perplexity = run.evaluate(TEXTS[:2], **QUIET).perplexity
        texts = run.generate(opening="A dog", temperature=0, precision="float32", **SHORT)
        settings = {"steps": 2, "precision": "float32", "device": device, **QUIET}
        run = ppl.fit(run.model, None, TEXTS, **settings)
        return [perplexity, *(record["loss"] for record in run.history)], texts

    folder = grouped_decoder(tmp_path)
    wanted = use("cpu")
    with pretend("cuda") as faults:
        numbers, texts = use("cuda")
    assert not faults, "\n".join(sorted(faults))
    assert (numbers, texts) == (pytest.approx(wanted[0], rel=1e-5), wanted[1])


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("use", USES)
def test_a_default_dtype_of_float64_is_used(networks, tmp_path, use):
    with default_dtype(torch.float64):
        run = use(networks, tmp_path / "run")
    tensors = [*run.model.parameters(), *run.model.buffers()]
    assert {each.dtype for each in tensors if each.is_floating_point()} == {torch.float64}


def test_a_run_gives_the_same_numbers_under_either_default_dtype(make_pair, tmp_path):
    run = ppl.fit(*make_pair(ppl.LM), TEXTS, steps=1, out=tmp_path, **QUIET)
    wanted, latent = run.evaluate(TEXTS).perplexity, ppl.Run(*make_pair())
    with default_dtype(torch.float64):
        assert ppl.load(tmp_path).evaluate(TEXTS).perplexity == pytest.approx(wanted, rel=1e-5)
        assert run.evaluate(TEXTS).perplexity == pytest.approx(wanted, rel=1e-5)
        ppl.fit(latent.model, latent.guide, TEXTS, steps=1, **QUIET)  # it was built in float32
        assert latent.evaluate(TEXTS[:2], particles=2, estimator="smc").perplexity > 1
        assert len(latent.generate(2, **SHORT)) == 2


def test_the_guide_check_runs_with_tf32_turned_off(make_pair, monkeypatch):
    monkeypatch.setattr(torch.backends, "fp32_precision", "ieee")
    model, guide = make_pair()
    assert ppl.check_guide(model, guide, model.collate(TEXTS[:3])).smc
    assert torch.backends.cudnn.enabled


def test_a_guide_follows_its_model_to_a_device(make_pair):
    class Own(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.loc = torch.nn.Parameter(torch.zeros(3))

        def forward(self, batch):
            with pyro.plate("documents", len(batch)):
                pyro.sample("z_t", pyro.distributions.Normal(self.loc, 1.0).to_event(1))
                each = pyro.distributions.Normal(self.loc[:2], 1.0).to_event(1)
                pyro.sample("z", ppl.Padded(each, batch.sentence_mask))

    with pretend("cuda") as faults:
        (model, guide), own = make_pair(), [Own(), Own()]
        model.cuda()
        svi = pyro.infer.SVI(model, guide, pyro.optim.SGD({"lr": 0.0}), ppl.ELBO())
        svi.step(next(model.batches(TEXTS)))
        ppl.Run(model, own[0]).evaluate(TEXTS[:1], particles=1)
        ppl.Run(model, own[1]).posterior(TEXTS[:1])
        assert {next(each.parameters()).device.type for each in (guide, *own)} == {"cuda"}
    assert not faults


@pytest.mark.parametrize(("has_nccl", "backend"), [(True, "cpu:gloo,cuda:nccl"), (False, "gloo")])
def test_nccl_is_used_only_where_torch_has_it(has_nccl, backend):
    with (
        mock.patch.multiple(torch.cuda, device_count=lambda: 1, set_device=lambda _: None),
        mock.patch.object(processes, "atexit"),
        mock.patch.object(processes, "dist") as dist,
    ):
        dist.is_initialized.return_value, dist.is_nccl_available.return_value = False, has_nccl
        processes._join()
    dist.init_process_group.assert_called_once_with(backend)


def test_a_result_prints_where_the_terminal_lacks_its_letters(make_pair, tmp_path):
    ppl.Run(*make_pair(ppl.LM)).save(tmp_path)
    words = ["-m", "ppl_models", "generate", tmp_path, "--opening", "猫 é", "--max-length", "1"]
    printed = subprocess.check_output(
        [sys.executable, *words], env=os.environ | {"PYTHONIOENCODING": "cp1252"}
    )
    assert printed.decode("cp1252").startswith("[1] \\u732b é")
