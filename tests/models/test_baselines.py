"""Optimus, hVAE and ARAE."""

import itertools
import math
import operator

import pyro
import pytest
import torch
from pyro.distributions import Normal, TransformedDistribution
from pyro.distributions.transforms import AffineTransform
from torch.nn.utils import parameters_to_vector

import ppl_models as ppl
from helpers import (
    SMALL_GUIDE,
    all_sequences,
    batch_of,
    planted,
    planted_tokenizer,
    same_weights,
    save_network,
    shake,
    snapshot,
    stories,
    topic_of,
    two_word_tokenizer,
)
from ppl_models.guides import DocumentGuide, EncoderGuide, MeanField
from ppl_models.infer.traces import run_sites
from ppl_models.models.baselines.optimus import FlooredELBO

pytestmark = pytest.mark.filterwarnings("ignore:.*had not ended")
SIZES = {
    ppl.Optimus: {"global_dim": 2},
    ppl.HVAE: {"global_dim": 1, "local_dim": 2, "plan_dim": 16, "lstm_width": 32},
    ppl.ARAE: {"lstm_width": 32},
}
VAES = [ppl.Optimus, ppl.HVAE]


def pair(model_class, decoder, encoder="cnn", **sizes):
    torch.manual_seed(0)
    model = model_class(decoder, **SIZES[model_class] | sizes)
    is_vae = model_class in VAES
    return model, DocumentGuide(model, encoder=encoder, **SMALL_GUIDE) if is_vae else None


def likelihood(model, batch, code):
    if isinstance(model, ppl.ARAE):  # it is no Pyro program
        return model.likelihood(batch, model.plans(code.expand(len(batch), -1)))
    given = {model.code_site: code.expand(len(batch), -1)}
    return pyro.poutine.trace(pyro.condition(model, given)).get_trace(batch).nodes["tokens"]["fn"]


@pytest.mark.parametrize("model_class", SIZES)
def test_all_sequences_sum_to_one(tmp_path, model_class):
    model, _ = pair(model_class, save_network(tmp_path, "gpt2", two_word_tokenizer()))
    shake(model)
    batch, ended = all_sequences(model, 5)
    tokens = batch.tokens
    one, other = (
        likelihood(model, batch, torch.randn(model.code_dim)).log_prob(tokens).double().exp()
        for _ in range(2)
    )
    assert [one.sum().item(), other.sum().item()] == pytest.approx([1, 1], abs=1e-5)
    assert 1e-4 < one[len(ended) :].sum() < 1 - 1e-4
    assert (one - other).abs().sum() > 0.01


@pytest.mark.parametrize("model_class", SIZES)
@pytest.mark.parametrize("network", ["decoder", "llama"])
def test_writing_draws_from_what_is_scored(request, model_class, network):
    model, _ = pair(model_class, request.getfixturevalue(network))
    shake(model)
    batch, code = batch_of(model, ["A dog finds a boat. Yes. The cat too."]), torch.randn(1, 32)
    code = code[:, : model.code_dim]
    wanted = likelihood(model, batch, code).token_log_probs(batch.tokens)[0]
    plans, cache, sentence, found = likelihood(model, batch, code).plans, None, 0, []
    for previous, token in itertools.pairwise([0, *batch.tokens[0].tolist()]):
        sentence += previous == model.decoder.marker
        new = torch.tensor([[previous]])
        log_probs, cache = model.decoder.next_log_probs(new, plans[:, sentence], cache)
        found.append(log_probs[0, token])
    torch.testing.assert_close(torch.stack(found), wanted, atol=1e-4, rtol=0)


@pytest.mark.parametrize("way", ["to_input", "to_memory"])
def test_z_reaches_optimus_by_each_way_alone(decoder, way):
    model, _ = pair(ppl.Optimus, decoder)
    shake(model)
    getattr(model.decoder, {"to_input": "to_memory", "to_memory": "to_input"}[way]).weight.data *= 0
    batch, code = batch_of(model, stories(1)), torch.randn(2, requires_grad=True)
    likelihood(model, batch, code).log_prob(batch.tokens).sum().backward()
    assert code.grad.abs().min() > 1e-3


@pytest.mark.parametrize("model_class", VAES)
def test_log_p_matches_quadrature(decoder, model_class):
    sizes = {"global_dim": 1} | ({"local_dim": 1} if model_class is ppl.HVAE else {})
    model, guide = pair(model_class, decoder, **sizes)
    shake(model)
    grid = torch.linspace(-8, 8, 321)[:, None]
    step, log_prior = math.log(0.05), Normal(0.0, 1.0).log_prob(grid[:, 0])
    if model_class is ppl.HVAE:  # z_2 is summed out
        log_prior = (model.p_z_1(grid).log_prob(grid[:, None]) + log_prior + step).logsumexp(1)
    batch = batch_of(model, ["The cat. A dog."] * len(grid))
    log_likelihood = likelihood(model, batch, grid).log_prob(batch.tokens)
    exact = (log_prior + log_likelihood + step).logsumexp(0).item()
    scores = ppl.Run(model, guide).evaluate(["The cat. A dog."], particles=4000)
    assert scores.log_likelihood == pytest.approx(exact, abs=0.05)
    assert scores.elbo < exact - 0.08
    assert scores.tokens == ppl.Run(ppl.LM(decoder)).evaluate(["The cat. A dog."]).tokens


@pytest.mark.parametrize("closed", [True, False])
def test_the_floor_is_under_each_dimension(decoder, closed):
    model, _ = pair(ppl.Optimus, decoder)
    loc = torch.tensor([0.1, 3.0], requires_grad=True)

    def guide(batch):
        moved = TransformedDistribution(Normal(torch.zeros(2), 1.0), AffineTransform(loc, 1.0))
        with pyro.plate("documents", len(batch)):
            pyro.sample("z", (Normal(loc, 1.0) if closed else moved).to_event(1))

    elbo = FlooredELBO(0.5 if closed else 20, max_plate_nesting=1)
    elbo.loss(model, guide, batch_of(model, stories(1)))
    counted = (elbo.terms.reconstruction - elbo.objective).item()
    assert counted == pytest.approx(0.5 + 3**2 / 2 if closed else 40, abs=1e-3)
    assert not closed or elbo.terms.kl["z"].item() == pytest.approx((0.1**2 + 3**2) / 2)


def test_under_the_floor_the_posteriors_fill_the_prior():
    """Or draws from the prior land where the decoder has never been."""
    x = Normal(0.0, 1.0).icdf(torch.linspace(0.001, 0.999, 500))[:, None]
    weights = gain, log_scale, slope = [
        torch.tensor(v, requires_grad=True) for v in (0.5, -1.0, 1.0)
    ]

    def model():
        with pyro.plate("documents", len(x)):
            z = pyro.sample("z", Normal(torch.zeros(1), 1.0).to_event(1))
            pyro.sample("x", Normal(slope * z, 1.0).to_event(1), obs=x)

    def guide():
        with pyro.plate("documents", len(x)):
            pyro.sample("z", Normal(gain * x, log_scale.exp()).to_event(1))

    elbo, optimizer = FlooredELBO(1.0, max_plate_nesting=1), torch.optim.Adam(weights, 0.01)
    for _ in range(400):
        optimizer.zero_grad()
        elbo.differentiable_loss(model, guide).backward()
        optimizer.step()
    assert log_scale.item() == pytest.approx(-1.0, abs=0.1)
    assert ((gain * x).var() + log_scale.exp() ** 2).item() == pytest.approx(1.0, abs=0.15)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_class", "settings"),
    [
        (ppl.Optimus, {"learning_rate": 5e-3, "topic_steps": 60}),
        (ppl.HVAE, {"learning_rate": 1e-2, "free_bits_per_token": 0.1}),
        (ppl.ARAE, {"learning_rate": 1e-2}),
    ],
)
def test_each_learns_planted_topics(tmp_path, model_class, settings):
    network = save_network(tmp_path, "gpt2", planted_tokenizer())
    texts, (new, topics) = planted(300)[0], planted(24, seed=1)
    sizes = {"local_dim": 8} if model_class is ppl.HVAE else {}
    run = ppl.fit(*pair(model_class, network, **sizes), texts, steps=120, batch_size=12, **settings)
    copies = map(topic_of, run.generate(like=new, seed=0, max_length=50))
    assert sum(map(operator.eq, copies, topics)) >= 18  # chance is 8
    drawn = run.generate(40, seed=0, max_length=50)
    assert {*map(topic_of, drawn)} >= {*topics}
    assert sum(text.split()[2:4] == ["meets", "the"] for text in drawn) >= 34
    if model_class in VAES:  # the source itself has 1.67, and a model with no topics 2.3
        assert 1.6 < run.evaluate(new, particles=8).perplexity < 2.2


@pytest.mark.parametrize(("model_class", "rate"), [(ppl.Optimus, 2e-4), (ppl.HVAE, 3e-3)])
def test_a_pretrained_encoder_moves_at_its_own_rate(decoder, encoder, model_class, rate):
    model, guide = pair(model_class, decoder, encoder)
    parts = guide.encoder, getattr(model.decoder, "lm", model.decoder)
    settings = {"topic_steps": 0} if model_class is ppl.Optimus else {}
    settings |= {"steps": 1, "valid_size": 0, "device": "cpu"}
    ppl.fit(model, guide, stories(8), **settings)  # this one also starts weights from the data
    before = [parameters_to_vector(part.parameters()) for part in parts]
    ppl.fit(model, guide, stories(8), **settings)
    after = [parameters_to_vector(part.parameters()) for part in parts]
    moves = [(new - old).abs().max().item() for old, new in zip(before, after, strict=True)]
    # Adam's first step is as long as its learning rate, which starts at a tenth of the peak.
    assert moves == pytest.approx([2e-5 / 10, rate / 10], rel=0.1)


def test_hvaes_two_latents_stay_apart_when_they_have_one_size(decoder):
    model, texts = ppl.HVAE(decoder, global_dim=4, local_dim=4, lstm_width=8), stories(8)
    run = ppl.fit(model, ppl.guides.DocumentGuide(model), texts, steps=2, progress=False)
    assert {"kl_global", "kl_local"} <= run.history[-1].keys()
    assert [*run.evaluate(texts[:2], particles=2).kl] == run.posterior(texts).by_document
    assert {"z_1", "z_2"} == set(run.posterior(texts))
    assert run.embed(texts).shape == (8, 4)
    found = ppl.analysis.collapse(run, texts, progress=False)
    assert found.z_1 is not found.z_2


@pytest.mark.parametrize("kind", ["optimus", "hvae", "arae"])
def test_the_commands_work(tmp_path, command, decoder, encoder, kind):
    (data := tmp_path / "a.txt").write_text("\n".join(stories(30)))
    own = ["--encoder", encoder] if kind == "optimus" else ["--lstm-width", 8]
    words = ["train", kind, data, "--decoder", decoder, *own, "--steps", 4, "--batch-size", 3]
    assert command(*words, "--out", tmp_path / "whole")["steps"] == 4
    folder, short = tmp_path / "whole", ["--max-length", 6]
    assert len(command("generate", folder, "-n", 2, *short)["texts"]) == 2
    assert command("generate", folder, "--opening", "The", *short)["texts"][0].startswith("The")
    assert len(command("interpolate", folder, *short)["texts"]) == 5
    assert len(command("interpolate", folder, "--from", "A.", "--to", "B.", *short)["texts"]) == 5
    found = command("encode", folder, data, "--out", tmp_path / "a.h5", fails=kind == "arae")
    assert "no posterior" in found if kind == "arae" else found["documents"] > 0
    (data := tmp_path / "b.txt").write_text("A boat finds a dog.")
    if kind == "arae":
        assert "ARAE has no perplexity" in command("evaluate", folder, data, fails=True)
    else:
        assert command("evaluate", folder, data, "--refine", 2)["kl_global"] > 0
        assert '"is"' in command("evaluate", folder, data, "--estimator", "smc", fails=True)


@pytest.mark.parametrize("model_class", SIZES)
def test_bfloat16_gives_nearly_the_same_loss(llama, model_class):
    settings = {"steps": 1, "valid_size": 0, "device": "cpu"}
    exact, rounded = (
        ppl.fit(*pair(model_class, llama), stories(8), precision=name, **settings).history[0][
            "loss"
        ]
        for name in ("float32", "bfloat16")
    )
    assert rounded != exact and rounded == pytest.approx(exact, rel=0.01)


def test_araes_code_does_not_depend_on_its_batch(decoder):
    model, texts = pair(ppl.ARAE, decoder)[0], ["A dog.", "The cat finds a long rope."]
    alone = torch.cat([model.encode(batch_of(model, [text])) for text in texts])
    torch.testing.assert_close(model.encode(batch_of(model, texts)), alone)


def test_a_users_guide_trains_hvae(decoder):
    class TopDown(EncoderGuide):
        def __init__(self, model):
            super().__init__(model, **SMALL_GUIDE)
            self.top, self.below = self.head(1), self.head(2, extra=1)

        def forward(self, batch):
            document = self.encoder(batch)
            with pyro.plate("documents", len(batch)):
                z_2 = pyro.sample("z_2", Normal(*self.top(document)).to_event(1))
                both = ppl.MarkovChain.join(document, z_2)
                pyro.sample("z_1", Normal(*self.below(both)).to_event(1))

    model, _ = pair(ppl.HVAE, decoder)
    before = snapshot(guide := TopDown(model))
    run = ppl.fit(model, guide, stories(20), steps=2, rate=3, valid_size=0)
    assert not same_weights(before, snapshot(guide))
    assert run.evaluate(["A boat."]).kl_local > 0
    with pytest.raises(ppl.InputError, match="usual guide is document"):
        MeanField(model)


@pytest.mark.parametrize("encoder", ["flat", "cnn"])
def test_other_encoders_are_sound_for_ht_hvae(make_pair, encoder):
    model, _ = make_pair(preset="paper")
    guide = MeanField(model, encoder=encoder, **SMALL_GUIDE)
    shake(guide)
    assert ppl.check_guide(model, guide, batch_of(model, stories(4))).warnings == []
    one, other = (
        run_sites(guide, batch_of(model, [f"A dog runs. {end}"]))["z"]["fn"].base.mean[0, 0]
        for end in ("The cat too.", "My map.")
    )
    assert torch.allclose(one, other, atol=1e-5) == (encoder == "cnn")  # flat reads all at once
