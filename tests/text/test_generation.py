import itertools
import warnings

import pytest
import torch
from transformers import AutoModelForCausalLM

import ppl_models as ppl
from helpers import SMALL, shake
from ppl_models.run.config import GenerationConfig
from ppl_models.text import generation
from ppl_models.text.batch import pad
from ppl_models.text.decoders.base import Given
from ppl_models.text.generation import draw, generate_tokens

PLAIN = GenerationConfig(top_k=0, max_length=25)


@pytest.mark.parametrize("network", ["decoder", "llama"])
@pytest.mark.parametrize("prompt", [[0], [0, 7, 8, 9]])
@pytest.mark.parametrize("preset", ["topics", "paper"])
@torch.no_grad()
def test_writing_and_scoring_give_the_same_logits(request, monkeypatch, network, prompt, preset):
    model = ppl.HTHVAE(request.getfixturevalue(network), preset=preset, **SMALL)
    shake(model)
    decoder, prompt, plans = model.decoder, torch.tensor(prompt), torch.randn(3, 9, 8)
    m, end = decoder.marker, decoder.tokenizer.end
    texts = [[5, m, 6, 7, m, m, 8, end], [9, end], [m, 4, 4, m, 3, end]]  # rows end and drop out
    steps = []

    def forced(log_probs, *_):
        steps.append(log_probs)
        return torch.tensor([text[len(steps) - 1] for text in texts if len(text) >= len(steps)])

    monkeypatch.setattr(generation, "draw", forced)
    assert generation.generate_tokens(decoder, 3, lambda _: plans, prompt, PLAIN) == texts
    for at, stepped in enumerate(steps):
        rows = [row for row, text in enumerate(texts) if len(text) > at]
        for row, got in zip(rows, stepped, strict=True):
            # Score the text so far, followed by each possible token in turn.
            tokens, _ = pad([[*texts[row][:at], token] for token in range(m + 1)], "cpu")
            prompts = prompt.expand(m + 1, -1)
            scored = decoder.token_log_probs(
                tokens, plans[row].expand(m + 1, -1, -1), Given(prompts, prompts >= 0)
            )
            torch.testing.assert_close(got, scored[:, -1], atol=1e-4, rtol=0)


@pytest.mark.parametrize("network", ["decoder", "llama"])
@torch.no_grad()
def test_a_text_does_not_depend_on_those_that_end_beside_it(request, network):
    # There the plan also decides where a sentence ends.
    model = ppl.HTHVAE(request.getfixturevalue(network), plan_enters="everywhere", **SMALL)
    shake(model)
    model.decoder.planning.marker_logit.bias.fill_(-2)
    plans, script = 3 * torch.randn(12, 2, 8), generation.Constraints(one_sentence=True, noise=1)

    def write(some):
        sampling = GenerationConfig(max_length=25, top_k=200)
        start = torch.tensor([0])
        return generation.generate_tokens(
            model.decoder, len(some), lambda _: some, start, sampling, script
        )

    together = write(plans)
    assert len({len(text) for text in together}) > 2
    assert together == [write(one)[0] for one in plans.split(1)]


def test_greedy_lm_writes_what_transformers_does(decoder):
    start = torch.tensor([[0]])
    stock = AutoModelForCausalLM.from_pretrained(decoder)
    wanted = stock.generate(start, attention_mask=start + 1, max_new_tokens=20, do_sample=False)
    greedy = GenerationConfig(temperature=0, max_length=20)
    assert (
        generation.generate_tokens(ppl.LM(decoder).decoder, 1, lambda _: None, start[0], greedy)
        == wanted[:, 1:].tolist()
    )


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [0.5, 0.3, 0.15, 0.05]),
        ({"temperature": 0.5}, [0.25, 0.09, 0.0225, 0.0025]),
        ({"temperature": 0}, [1, 0, 0, 0]),
        ({"top_k": 2}, [0.5, 0.3, 0, 0]),
        ({"top_p": 0.9}, [0.5, 0.3, 0.15, 0]),
    ],
)
def test_draws_follow_the_filtered_distribution(options, weights):
    log_probs = torch.tensor([0.5, 0.3, 0.15, 0.05]).log().expand(40_000, -1)
    shares = generation.draw(log_probs, GenerationConfig(**options)).bincount(minlength=4) / 40_000
    assert shares.tolist() == pytest.approx([w / sum(weights) for w in weights], abs=0.01)


def test_shared_noise_gives_like_rows_one_choice_from_the_right_distribution():
    weights = torch.tensor([0.6, 0.3, 0.1])
    drawn = torch.stack(
        [generation.draw(weights.log().expand(2, -1), PLAIN, s) for s in range(3000)]
    )
    assert torch.equal(drawn[:, 0], drawn[:, 1])
    assert (drawn[:, 0].bincount() / 3000).tolist() == pytest.approx(weights.tolist(), abs=0.03)


@torch.no_grad()
def test_writing_after_an_opening_goes_on_as_if_it_had_been_drawn(decoder):
    model = ppl.HTHVAE(decoder, **SMALL)
    shake(model)
    plans, start = 3 * torch.randn(1, 30, 8), torch.tensor([0])

    def write(*script):
        greedy = GenerationConfig(temperature=0, max_length=25)
        return generation.generate_tokens(
            model.decoder, 1, lambda _: plans, start, greedy, *script
        )[0]

    # The first bias at which markers and words both come.
    for bias in torch.arange(-4, 4, 0.25):
        model.decoder.planning.marker_logit.bias.fill_(bias)
        if (whole := write())[:12].count(model.decoder.marker):
            break
    assert 0 < whole[:12].count(model.decoder.marker) < 12
    assert write(generation.Constraints(opening=whole[:12]))[:13] == whole[12:]


def test_by_default_no_text_loops_and_any_option_lifts_the_guards(make_pair):
    model, guide = make_pair()
    with torch.no_grad():  # the plan pushes one token far above all others
        model.decoder.topics.words.weight.zero_()[50] = 20
        model.planner.linear.bias.fill_(1)
    run, word = ppl.Run(model, guide), model.decoder.tokenizer.decode([49])

    def longest(**options):
        with warnings.catch_warnings(action="ignore"):
            texts = run.generate(3, seed=0, max_length=40, **options)
        return max(text.count(word) for text in texts)

    assert longest(top_k=50) > 30
    assert longest() == longest(top_k=50, guards=True) < 0.8 * longest(top_k=50)
    assert longest(no_repeat_ngram_size=1) == 1
    assert longest(min_p=0.5) > 30


def test_the_processors_act_as_they_do_in_transformers(make_pair):
    model, _ = make_pair(ppl.LM)
    tokenizer, network = model.decoder.tokenizer, model.decoder.lm.network.eval()
    wanted = network.generate(
        torch.tensor([[tokenizer.start]]),
        max_new_tokens=30,
        do_sample=False,
        no_repeat_ngram_size=2,
    )
    with warnings.catch_warnings(action="ignore"):
        options = {"temperature": 0, "max_length": 30}
        plain, limited, penalised = (
            ppl.Run(model).generate(**options, **each)[0]
            for each in ({}, {"no_repeat_ngram_size": 2}, {"repetition_penalty": 100})
        )
        assert penalised == ppl.Run(model).generate(**options, no_repeat_ngram_size=1)[0]
    assert plain != limited == tokenizer.decode(wanted[0].tolist()).strip()
    log_probs = torch.tensor([[0.5, 0.3, 0.15, 0.05]]).log().expand(4000, -1)
    drawn = draw(log_probs, GenerationConfig.parse({"min_p": 0.4})).bincount(minlength=4) / 4000
    assert drawn.tolist() == pytest.approx([0.625, 0.375, 0, 0], abs=0.03)


def test_by_default_an_unsure_decoder_does_not_break_off_a_sentence(make_pair):
    model, _ = make_pair()
    model.decoder.planning.marker_logit.bias.data.fill_(-1)
    tokenizer, marker = model.decoder.tokenizer, model.decoder.marker

    def before_markers(**options):
        plans, start = torch.zeros(4, 99, 8), torch.tensor([tokenizer.start])
        config = GenerationConfig.parse({"max_length": 60, **options})
        texts = generate_tokens(model.decoder, 4, lambda _: plans, start, config)
        pairs = (pair for text in texts for pair in itertools.pairwise(text))
        return [tokenizer.decode([a] * (a != marker)) for a, b in pairs if b == marker]

    assert any(text.isalpha() for text in before_markers(top_k=50))
    assert (guarded := before_markers())
    assert all(text and not text[-1].isalnum() for text in guarded)
