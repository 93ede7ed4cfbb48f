import math
import warnings

import pyro
import pytest
import torch
from pyro.infer import SVI

import ppl_models as ppl
from helpers import batch_of, stories
from ppl_models.guides import MeanField

TEXTS = stories(6)
pytestmark = pytest.mark.filterwarnings("ignore:.*had not ended")


@pytest.fixture
def run(make_pair):
    return ppl.Run(*make_pair(shaken=True))


def test_figures_follow_their_definitions(run, make_pair):
    texts = [*TEXTS[:2], "Café"]
    scores, plain = (
        run.evaluate(texts, particles=4, estimator="is"),
        ppl.Run(*make_pair(ppl.LM)).evaluate(texts),
    )
    tokens = sum(len(run.model.decoder.lm.tokenizer(text).input_ids) + 1 for text in texts)
    assert scores.tokens == plain.tokens == tokens
    assert scores.bytes == len("".join(texts)) + 1
    assert scores.perplexity == pytest.approx(math.exp(-scores.log_likelihood / tokens))
    assert 2 ** (scores.bits_per_byte * scores.bytes / tokens) == pytest.approx(scores.perplexity)
    assert scores.elbo == pytest.approx(scores.reconstruction - scores.kl_global - scores.kl_local)
    assert (scores.per_document.elbo < scores.per_document.log_likelihood).all()
    assert plain.log_likelihood == plain.elbo == plain.reconstruction
    assert scores.against(plain).estimate == pytest.approx(scores.perplexity / plain.perplexity)
    with pytest.raises(ppl.InputError, match="same documents"):
        scores.against(run.evaluate(TEXTS, particles=1, estimator="is"))


def test_a_documents_estimate_depends_on_the_seed_but_not_on_other_documents(run):
    def estimates(texts, seed=0):
        return run.evaluate(texts, particles=3, seed=seed).per_document.log_likelihood.tolist()

    assert estimates(TEXTS[1:4])[1:] == estimates(TEXTS[2:4]) == estimates(TEXTS[3:1:-1])[::-1]
    assert estimates(TEXTS[:1]) != estimates(TEXTS[:1], seed=1)


def test_scoring_turns_dropout_off_and_back_on(make_pair):
    model, _ = make_pair(ppl.LM, dropout=0.5)
    one, other = (ppl.Run(model).evaluate(TEXTS, seed=seed).perplexity for seed in (0, 1))
    assert one == other
    assert model.training


def test_skipped_documents_are_counted_and_rows_still_match(run):
    with pytest.warns(UserWarning, match="Skipped 2 of 4 documents: 1 empty; 1 too long"):
        scores = run.evaluate(
            run.model.keep(["", TEXTS[0], "~" * 500, TEXTS[1]], skip_long=True),
            particles=1,
            estimator="is",
        )
    assert (scores.documents, scores.skipped, scores.per_document.row.tolist()) == (2, 2, [1, 3])


def test_it_warns_of_documents_that_a_users_own_script_trained_on(run, tmp_path):
    svi = SVI(run.model, run.guide, pyro.optim.Adam({"lr": 1e-3}), ppl.ELBO())
    run.model.eval()  # as `fit` and `load` leave it
    svi.step(batch_of(run.model, TEXTS[:2]))
    z = torch.randn(1, 1, 2, requires_grad=True)  # a gradient in the latents alone, as NUTS takes
    other = batch_of(run.model, TEXTS[2:3])
    plans = run.model.planner(torch.zeros(1, 3), z)
    torch.autograd.grad(run.model.likelihood(other, plans).log_prob(other.tokens), z)
    svi.evaluate_loss(batch_of(run.model, TEXTS[2:]))
    run.save(tmp_path)
    with pytest.warns(UserWarning, match="trained on 2 of these 6 documents"):
        assert ppl.load(tmp_path).evaluate(TEXTS, particles=1, estimator="is").trained_on == 2
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The run trained on")
        assert run.evaluate(TEXTS[2:], particles=1, estimator="is").trained_on == 0


def test_posterior_is_the_guides_in_the_inputs_order(run):
    posterior = run.posterior(TEXTS)
    batch = batch_of(run.model, TEXTS)
    nodes = pyro.poutine.trace(run.guide).get_trace(batch).nodes
    close = {"atol": 1e-4, "rtol": 0}
    torch.testing.assert_close(posterior.z_t.mean, nodes["z_t"]["fn"].mean, **close)
    torch.testing.assert_close(posterior.z_t.scale, nodes["z_t"]["fn"].stddev, **close)
    for d, sentences in enumerate(batch.sentences):
        wanted = nodes["z"]["fn"].mean[d, : len(sentences)]
        torch.testing.assert_close(posterior.z.mean[d], wanted, **close)


def test_generation_is_seeded(run):
    one, again, other = (run.generate(5, seed=s, max_length=9, batch_size=2) for s in (1, 1, 2))
    assert one == again != other
    assert len(set(one)) == 5


def test_markers_never_show_and_a_cut_text_is_reported(run):
    run.model.decoder.planning.marker_logit.bias.data.fill_(50)
    with pytest.warns(UserWarning, match="2 of 2 texts had not ended at the limit of 128 tokens"):
        assert run.generate(2, top_k=50) == ["", ""]


@pytest.mark.slow
def test_a_trained_model_writes_sentences_like_its_corpus(make_pair):
    run = ppl.fit(
        *make_pair(), stories(200), steps=250, batch_size=4, learning_rate=1e-2, progress=False
    )
    known = {s for document in batch_of(run.model, stories(999)).sentences for s in document}
    texts = run.generate(20, seed=0, temperature=0.5, max_length=80)
    written = [s for document in batch_of(run.model, texts).sentences for s in document]
    assert len(written) > 25
    # It is about 80%, by seed and processor: the latents can push so small a decoder off its way.
    assert sum(sentence in known for sentence in written) > 0.6 * len(written)


def test_decode_follows_the_given_latents_and_then_the_prior(run):
    run.model.decoder.planning.marker_logit.weight.data.zero_()
    run.model.decoder.planning.marker_logit.bias.data.fill_(50)  # every step starts a sentence
    z_t, given, chains = torch.randn(2, 3), [torch.randn(3, 2), torch.randn(1, 2)], []
    run.model.planner.register_forward_pre_hook(lambda _, args: chains.append(args[1]))
    run.model.transition.head.mlp[-1].bias.data[2:] = -50  # no noise, so the chain can be checked
    run.decode(z_t, z=given, max_length=5)
    for row, z in enumerate(chains[-1]):
        assert len(z) == 5
        assert torch.equal(z[: len(given[row])], given[row])
        for i in range(len(given[row]), 5):
            wanted = run.model.transition(z[i - 1], z_t[row]).mean
            torch.testing.assert_close(z[i], wanted, atol=1e-3, rtol=0)


def test_each_text_gets_its_own_latents_and_title(make_pair):
    run = ppl.Run(*make_pair(shaken=True, conditional=True, preset="paper"))
    z_t, z, titles = (
        torch.randn(3, 3),
        3 * torch.randn(3, 9, 2),
        ["A dog", "The cat finds", "A dog"],
    )
    greedy = {"temperature": 0, "max_length": 8}
    run.model.decoder.planning.marker_logit.bias.data.fill_(-9)
    together = run.decode(z_t, z, title=titles, **greedy)
    assert together == [
        run.decode(z_t[i], z[i : i + 1], title=titles[i], **greedy)[0] for i in range(3)
    ]
    assert len(set(together)) == 3


def test_a_diverged_model_is_named(run):
    run.guide.global_head.mlp[-1].bias.data[0] = 1e6
    with pytest.raises(FloatingPointError, match=r"row 0 .* diverged"):
        run.evaluate(TEXTS[:1], particles=1, temperatures=2)


def test_mistakes_get_a_message(run, make_pair):
    titled, plain = ppl.Run(*make_pair(conditional=True)), ppl.Run(*make_pair(ppl.LM))
    for call, message in [
        (lambda: run.decode(torch.zeros(2, 5)), r"z_t has shape \[texts, 3\]"),
        (lambda: run.decode(torch.zeros(2, 3), torch.zeros(1, 4, 2)), "z is for 1 texts"),
        (lambda: run.generate(0), "1 or more"),
        (lambda: run.generate(1, top_p=2), "top_p cannot be 2"),
        (lambda: ppl.fit(run.model, run.guide, TEXTS, topic_step=1), "Did you mean topic_steps"),
        (lambda: run.generate(1, title="A"), "takes no title"),
        (lambda: run.evaluate([]), "no document"),
        (lambda: run.evaluate(TEXTS, particles=0), "particles cannot be 0"),
        (lambda: titled.generate(1), "needs one"),
        (lambda: titled.generate(1, title="~" * 200), "title fills"),
        (lambda: titled.generate(2, title=["A", None]), "must be a string"),
        (lambda: run.decode(), "Give z_t, z or both"),
        (lambda: MeanField(plain.model), "not a guide for LM"),
        (lambda: titled.evaluate(TEXTS), "conditional on a title"),
        (lambda: plain.posterior(TEXTS), "lm has no latents"),
    ]:
        with pytest.raises(ppl.InputError, match=message):
            call()
