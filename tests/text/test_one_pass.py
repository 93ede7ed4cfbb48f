"""With the plan in the logits alone, one pass of the decoder serves guide, model and particles."""

from contextlib import contextmanager

import pyro
import pytest
import torch

import helpers
import ppl_models as ppl
from helpers import SMALL, SMALL_GUIDE, stories
from ppl_models.guides import Amortized, Iterative

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TEXTS = ["A dog. The cat paints a boat. Her brother finds the map.", "A dog follows."]


@contextmanager
def passes_of(model):
    """The number of texts in each."""
    passes = []

    def count(module, arguments, options):
        passes.append(len(options["inputs_embeds"]))

    with model.decoder.lm.network.register_forward_pre_hook(count, with_kwargs=True):
        yield passes


@pytest.fixture
def pair(decoder):
    model = ppl.HTHVAE(decoder, **SMALL)
    helpers.shake(model, guide := Iterative(model, **SMALL_GUIDE))
    return model.eval(), guide.eval()


@pytest.mark.parametrize("titles", [None, ["A longer title", ""]])
def test_held_predictions_give_the_full_softmax_and_its_gradient(decoder, titles):
    helpers.shake(model := ppl.HTHVAE(decoder, conditional=bool(titles), **SMALL))
    model.decoder.topics.words.rows[100:] = 0  # so that many tokens share a row
    batch = helpers.batch_of(model, TEXTS, titles)
    plans = (3 * torch.randn(5, 2, 3, 8)).requires_grad_()
    found = []
    for is_learning in (True, False):
        model.requires_grad_(is_learning)
        with passes_of(model) as passes:
            log_probs = model.likelihood(batch, plans).token_log_probs(batch.tokens)
        found.append((log_probs, *torch.autograd.grad(log_probs.sum(), plans)))
        assert passes == [2]
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


def test_a_step_takes_one_pass_and_gives_the_gradient_of_two(pair):
    (model, guide), gradients = pair, []
    batch, guide = model.collate(TEXTS), guide.requires_grad_(False)
    for elbo, wanted in (
        (ppl.IWAE(1, max_plate_nesting=1), [2]),
        (pyro.infer.Trace_ELBO(), [2, 2]),
    ):
        pyro.set_rng_seed(0)
        with passes_of(model) as passes:
            loss = elbo.differentiable_loss(model, guide, batch)
        gradients.append(torch.autograd.grad(loss, [*model.decoder.parameters()]))
        assert passes == wanted
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("how", [{"estimator": "is", "particles": 1024}, {"estimator": "ais"}])
def test_scoring_reads_each_document_once(pair, how):
    run, counts = ppl.Run(*pair), []
    for texts in (stories(1), stories(3)):
        with passes_of(run.model) as passes:
            run.evaluate(texts, progress=False, **how)
        counts.append(sum(passes))
    assert counts == [1, 3]


def test_a_change_of_the_weights_is_seen_by_the_next_call(pair):
    run = ppl.Run(*pair)
    before = run.posterior(TEXTS).z_t.mean
    run.model.decoder.lm.embedding.weight.data.mul_(3)
    assert not torch.allclose(before, run.posterior(TEXTS).z_t.mean, atol=1e-3)


def test_embed_and_the_topics_take_no_pass(pair):
    (model, guide), texts = pair, stories(30)
    plain = Amortized(model, **SMALL_GUIDE)
    plain.load_state_dict(guide.state_dict(), strict=False)
    with passes_of(model) as passes:
        run = ppl.Run(model, guide)
        assert (run.embed(texts) == ppl.Run(model, plain).embed(texts)).all()
        ppl.analysis.outliers(run, texts), ppl.analysis.topics(run, texts, 2)
    assert passes == []


@pytest.mark.parametrize("plan_enters", ["logits", "everywhere"])
def test_the_steps_raise_an_untrained_guides_elbo(decoder, plan_enters):
    helpers.shake(model := ppl.HTHVAE(decoder, plan_enters=plan_enters, **SMALL))
    guide, plain = Iterative(model, **SMALL_GUIDE), Amortized(model, **SMALL_GUIDE)
    plain.load_state_dict(guide.state_dict(), strict=False)
    table = ppl.compare(model, {"plain": plain, "steps": guide}, stories(24), estimator="is")
    assert table.elbo["steps"] - table.elbo["plain"] > 2 * table.elbo_se["steps"] > 0


def test_a_run_keeps_where_its_plan_entered(decoder, tmp_path):
    helpers.shake(model := ppl.HTHVAE(decoder, plan_enters="everywhere", **SMALL))
    (run := ppl.Run(model, Amortized(model, **SMALL_GUIDE))).save(tmp_path / "run")
    loaded = ppl.load(tmp_path / "run", model=ppl.HTHVAE(decoder, **SMALL))
    assert loaded.model.options == model.options
    assert loaded.evaluate(TEXTS).log_likelihood == run.evaluate(TEXTS).log_likelihood
    assert ppl.HTHVAE(decoder, preset="paper").options["plan_enters"] == "everywhere"
    with pytest.raises(ppl.InputError, match="no topic head"):
        ppl.HTHVAE(decoder, preset="paper", plan_enters="logits")


def test_a_stored_run_keeps_its_decoder_when_its_class_names_none(decoder, tmp_path):
    class Usual(ppl.HTHVAE):
        def __init__(self, decoder_of_old=None):
            super().__init__(decoder_of_old, **SMALL)

    ppl.Run(Usual(decoder)).save(tmp_path / "run")
    assert ppl.load(tmp_path / "run", model=Usual).model.options["decoder"] == decoder


def test_a_long_text_keeps_few_activations_and_has_the_same_gradient(tmp_path, monkeypatch):
    model = ppl.LM(helpers.save_network(tmp_path, "llama", helpers.byte_tokenizer()))
    batch, found, kept = model.collate(TEXTS), [], []
    for long in (1024, 4):
        monkeypatch.setattr("ppl_models.text.decoders.causal_lm._LONG", long)
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda each, sizes=sizes: sizes.append(each.numel()) or each, lambda each: each
        ):
            log_p = model.likelihood(batch).log_prob(batch.tokens).sum()
        log_p.backward()
        found.append([weight.grad for weight in model.parameters()])
        kept.append(sum(sizes))
        model.zero_grad()
    torch.testing.assert_close(*found)
    assert kept[1] < 0.7 * kept[0]


def test_guidance_multiplies_the_plans_term_alone(pair, monkeypatch):
    run, drawn_from = ppl.Run(*pair), []

    def draw(log_probs, *_):
        drawn_from.append(log_probs[0, :-1])
        return torch.tensor([run.model.decoder.tokenizer.end])

    monkeypatch.setattr("ppl_models.text.generation.draw", draw)
    for guidance in (0, 1, 2.5):
        run.generate(1, seed=0, top_k=0, guidance=guidance)
    run.generate(1, seed=0, top_k=0)
    none, once, more, unset = (each - each.mean() for each in drawn_from)
    torch.testing.assert_close(more - none, 2.5 * (once - none), atol=1e-4, rtol=0)
    assert torch.equal(unset, once) and (once - none).abs().max() > 0.1
    with pytest.raises(ppl.InputError, match="guidance"):
        ppl.Run(ppl.LM(run.model.options["decoder"])).generate(1, guidance=2)


def test_a_modern_decoder_is_fine_tuned_more_gently(decoder, llama):
    def rate(network, given=None, **options):
        model = ppl.LM(network, **options)
        run = ppl.fit(model, None, stories(4), steps=1, learning_rate=given, progress=False)
        return run.settings["learning_rate"]

    assert (rate(decoder), rate(llama), rate(llama, lora_rank=2)) == (2e-4, 5e-5, 2e-4)
    assert rate(llama, 2e-4) == 2e-4


@pytest.mark.parametrize(("scale", "stretch"), [(0.75, 1.25), (9.0, 2.0)])
def test_like_takes_the_mean_at_the_length_of_a_draw(pair, monkeypatch, scale, stretch):
    def guide(batch):
        each = torch.ones(*batch.sentence_mask.shape, model.local_dim)
        with pyro.plate("documents", len(batch)):
            code = pyro.distributions.Normal(torch.ones(model.global_dim), scale).to_event(1)
            pyro.sample("z_t", code)
            pyro.sample("z", pyro.distributions.Normal(-each, 1.0).to_event(2))

    (model, _), seen = pair, []
    plan_source = model.plan_source
    monkeypatch.setattr(model, "plan_source", lambda *a: seen.append(a[1]) or plan_source(*a))
    for guards in (True, False):
        ppl.Run(model, guide).generate(like=TEXTS[:1], guards=guards, max_length=2, seed=0)
    centred, drawn = seen
    assert centred["z_t"][0].numpy() == pytest.approx(stretch, abs=1e-4)
    assert centred["z"][0].numpy() == pytest.approx(-stretch, abs=1e-4)
    assert drawn["z_t"][0].std() > 0.1
