"""A tiny model learns planted topics, and each way of steering then chooses among them."""

import pytest
import torch

import ppl_models as ppl
from helpers import (
    TOPICS,
    batch_of,
    planted,
    planted_tokenizer,
    save_network,
    stories,
    token_log_probs,
    topic_of,
)
from ppl_models.guides import MeanField

pytestmark = pytest.mark.filterwarnings("ignore:.*had not ended", "ignore:The run trained on")
HELD_OUT, NAMES = planted(45, seed=1)


def of_topic(name):
    return [text for text, own in zip(HELD_OUT, NAMES, strict=True) if own == name]


def share_on_topic(texts, names):
    return sum(topic_of(text) == name for text, name in zip(texts, names, strict=True)) / len(texts)


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    decoder = save_network(tmp_path_factory.mktemp("planted"), "gpt2", planted_tokenizer())

    def run(titled=False, **settings):
        torch.manual_seed(0)
        texts, names = planted(600)
        model = ppl.HTHVAE(decoder, conditional=titled, global_dim=4, local_dim=4, plan_dim=16)
        settings = {"steps": 150, "learning_rate": 6e-3, "precision": "float32"} | settings
        corpus = ppl.Corpus(texts, names if titled else None)
        guide = MeanField(model, encoder_width=16)
        return ppl.fit(model, guide, corpus, progress=False, **settings)

    return run


@pytest.fixture(scope="module")
def run(train):
    return train()


@pytest.mark.parametrize("keep", ["all", "global"])
def test_a_text_from_a_posterior_keeps_the_topic(run, keep):
    assert share_on_topic(run.generate(like=HELD_OUT, keep=keep, seed=0), NAMES) > 0.75


def test_texts_from_the_prior_have_every_topic_and_match_no_document(run):
    texts = run.generate(len(NAMES), seed=0)
    assert set(map(topic_of, texts)) >= set(TOPICS)
    assert share_on_topic(texts, NAMES) < 0.55


def test_a_direction_moves_texts_from_one_group_to_the_other(run):
    sea = of_topic("sea")
    shift = run.direction(sea, of_topic("sky"))
    moved = run.generate(like=sea, keep="global", shift=shift, seed=0)
    assert share_on_topic(moved, ["sky"] * len(sea)) > 0.7


def test_interpolation_runs_from_one_documents_topic_to_the_others(run):
    paths = [run.interpolate(of_topic("sea")[0], of_topic("farm")[0], seed=s) for s in range(6)]
    assert share_on_topic([path[0] for path in paths], ["sea"] * 6) > 0.8
    assert share_on_topic([path[-1] for path in paths], ["farm"] * 6) > 0.8


def test_interpolated_texts_differ_by_z_t_alone(run):
    same = run.interpolate(HELD_OUT[0], HELD_OUT[0], seed=0, batch_size=2)
    assert len(set(same)) == 1
    assert same != run.interpolate(HELD_OUT[0], HELD_OUT[0], seed=1)
    coarse, fine = (run.interpolate(n=n, seed=2) for n in (3, 5))
    assert fine[::2] == coarse
    assert len(set(coarse)) > 1


def test_an_opening_is_kept_and_sets_the_topic(run):
    opening = "The cow meets the hay by the barn . The plough meets"
    texts = run.generate(20, opening=opening, seed=0)
    assert all(text.startswith(f"{opening} ") for text in texts)
    assert share_on_topic([text[len(opening) :] for text in texts], ["farm"] * 20) > 0.75


@pytest.mark.parametrize("sentence", [0, 1, -1])
def test_rewriting_changes_that_sentence_alone(run, sentence):
    parts = [f"The  {noun} meets the hay by the barn ." for noun in ("cow", "plough", "hay")]
    text = f"{parts[0]}\n{parts[1]} {parts[2]}"
    before, after = text.split(parts[sentence])
    with pytest.warns(UserWarning, match="cannot spell"):
        texts = run.rewrite(text, sentence, n=20, seed=0)
    assert all(each.startswith(before) and each.endswith(after) for each in texts)
    new = [each.removeprefix(before).removesuffix(after) for each in texts]
    assert len(set(new)) > 10
    assert sum(each.count(".") == 1 for each in new) > 14
    assert share_on_topic(new, ["farm"] * 20) > 0.6  # chance is a third


def test_a_title_steers_the_prior_and_the_decoder(train):
    run = train(titled=True)
    assert share_on_topic(run.generate(len(NAMES), title=NAMES, seed=0), NAMES) > 0.85
    # With no help from the title's tokens, by the z_t that the other title's prior draws.
    z_t = run.model.global_prior(batch_of(run.model, ["The"] * 20, ["sky"] * 20)).sample()
    assert share_on_topic(run.decode(z_t, title="sea", seed=0), ["sky"] * 20) > 0.5
    latents = {"z_t": z_t[:1], "z": torch.zeros(1, 1, 4)}
    sea, farm = (
        token_log_probs(run.model, batch_of(run.model, ["The boat ."], [title]), **latents)
        for title in ("sea", "farm")
    )
    assert (sea - farm).abs().max() > 1e-3


@pytest.mark.parametrize("rate", [5, 12])
def test_the_rate_is_held_on_held_out_text_with_both_levels_in_use(train, rate):
    scores = train(rate=rate, topic_steps=400, steps=60).evaluate(
        HELD_OUT, particles=4, estimator="is"
    )
    levels = [kl / scores.documents for kl in (scores.kl_global, scores.kl_local)]
    assert sum(levels) == pytest.approx(rate, rel=0.15)
    assert min(levels) > rate / 3


def test_a_rate_that_was_not_reached_is_reported(train):
    with pytest.warns(UserWarning, match="not the rate of 5000"):
        train(rate=5000, steps=1)


@pytest.mark.parametrize("model_class", [ppl.HTHVAE, ppl.LM])
def test_an_opening_is_continued_as_if_the_model_had_written_it(make_pair, model_class):
    model, guide = make_pair(model_class)
    run = ppl.fit(model, guide, stories(200), steps=150, learning_rate=1e-2, progress=False)
    texts = run.generate(10, opening="A dog finds a boat. The old", temperature=0.3, seed=0)
    assert all(text.startswith("A dog finds a boat. The old sailor ") for text in texts)


def test_mistakes_get_a_message(run, make_pair):
    plain, unguided = ppl.Run(*make_pair(ppl.LM)), ppl.Run(run.model)
    for call, message in [
        (lambda: run.generate(2, like=HELD_OUT), "takes no n"),
        (lambda: run.generate(like=HELD_OUT, keep="local"), 'keep is "all" or "global"'),
        (lambda: run.generate(keep="global"), "there are none"),
        (lambda: run.generate(like="One text."), "list or column"),
        (lambda: run.generate(like=HELD_OUT, title="A"), "takes no title"),
        (lambda: run.generate(opening=" "), "some text in it"),
        (lambda: run.generate(opening="the " * 199 + "cow"), "opening fills"),
        (lambda: run.generate(shift=torch.zeros(3)), "shift has shape"),
        (lambda: run.generate(3, shift=torch.zeros(2, 4)), "shift is for 2 texts"),
        (lambda: run.interpolate(n=1), "2 texts or more"),
        (lambda: run.interpolate("", HELD_OUT[0]), "no document to use"),
        (lambda: run.rewrite("The cow .", 1), "has 1 sentence"),
        (lambda: run.direction([], HELD_OUT), "no document to use"),
        (lambda: unguided.generate(like=HELD_OUT), "needs the model.s guide"),
        (lambda: plain.generate(like=HELD_OUT), "lm cannot relate"),
        (lambda: plain.interpolate(), "lm cannot relate"),
    ]:
        with pytest.raises(ppl.InputError, match=message):
            call()
