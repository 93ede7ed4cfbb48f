"""Scores compare only under the same conditions, and a sample stands for its whole file."""

import pandas as pd
import pytest
import torch

import ppl_models as ppl
from helpers import SMALL_GUIDE, blobs, shake, stories
from ppl_models import analysis
from ppl_models.cli import analyze
from ppl_models.guides import Flow, GMVAEGuide, Structured

TEXTS = stories(30)


@pytest.fixture
def data(tmp_path):
    pd.DataFrame({"text": TEXTS, "title": "A dog"}).to_csv(tmp_path / "a.csv", index=False)
    return tmp_path / "a.csv"


def test_against_refuses_each_difference_by_name(make_pair):
    corpus, run = ppl.Corpus(TEXTS[:2], ["A dog"] * 2), ppl.Run(*make_pair())
    ours = run.evaluate(corpus, particles=2)
    swapped = [text.replace("a boat", "the map") + " " for text in TEXTS[:2]][::-1]
    for other, message in [
        (run.evaluate(corpus, particles=1), "particles = 2, and the other 1"),
        (run.evaluate(corpus, particles=2, refine=1), "refine = 0"),
        (run.evaluate(corpus, particles=2, estimator="smc"), "estimator = ais"),
        (run.evaluate(swapped, particles=2), "same documents"),
        (ppl.Run(*make_pair(ppl.LM, conditional=True)).evaluate(corpus), "given titles"),
        (run, "another result of evaluate"),
    ]:
        with pytest.raises(ppl.InputError, match=message):
            ours.against(other)
    # The plain decoder's likelihood is exact, so its particles do not matter. Nor does the seed.
    for other in (
        ppl.Run(*make_pair(ppl.LM)).evaluate(corpus),
        run.evaluate(corpus, particles=2, seed=1),
    ):
        assert ours.against(other).estimate == pytest.approx(ours.perplexity / other.perplexity)


def test_against_refuses_other_vectors_of_the_same_count():
    model, x = ppl.GMVAE(8, hidden=8, components=2), blobs(2000)[0]
    run, changed = ppl.Run(model, GMVAEGuide(model)), x.clone()
    changed[1999, 0] += 1
    ours = run.evaluate(x, particles=1)
    assert ours.against(run.evaluate(x.numpy(), particles=1)).estimate == 0
    with pytest.raises(ppl.InputError, match="same vectors"):
        ours.against(run.evaluate(changed, particles=1))


def test_the_command_refuses_before_it_scores(make_pair, llama, tmp_path, data, command):
    ppl.Run(*make_pair(ppl.LM)).save(tmp_path / "a")
    ppl.Run(ppl.LM(llama)).save(tmp_path / "b")
    ppl.Run(*make_pair(ppl.LM, conditional=True)).save(tmp_path / "c")
    for other, message in (("b", "different tokenizers"), ("c", "given titles")):
        words = ["evaluate", tmp_path / "a", data, "--title-field", "title"]
        assert message in command(*words, "--against", tmp_path / other, fails=True)
        assert "scoring" not in command.stderr


def test_a_warning_names_the_run_that_trained_on_the_data(make_pair, tmp_path, data, command):
    ppl.Run(*make_pair(ppl.LM)).save(tmp_path / "new")
    ppl.fit(*make_pair(ppl.LM), TEXTS, steps=2, batch_size=4, out=tmp_path / "old", progress=False)
    scores = command("evaluate", tmp_path / "new", data, "--against", tmp_path / "old")
    assert (scores["trained_on"], scores["against"]["trained_on"]) == (0, 8)
    assert f"The other run, {tmp_path / 'old'}, trained on 8 of" in command.stderr
    assert "The run trained" not in command.stderr


def test_analyze_takes_a_seeded_sample(make_pair, tmp_path, data, command, monkeypatch):
    ppl.Run(*make_pair()).save(tmp_path / "run")
    seen = []

    def report(_, some, *arguments, **options):
        seen.append(some.rows.tolist())
        return type("Found", (dict,), {"tables": {}})()

    monkeypatch.setattr(analyze, "report", report)
    for flags in (["--limit", 8], ["--limit", 8], ["--limit", 8, "--seed", 1], []):
        command("analyze", tmp_path / "run", data, "--out", tmp_path / "a.html", *flags)
    assert seen[0] == seen[1] != seen[2]
    assert all(len({*rows}) == 8 and max(rows) - min(rows) > 15 for rows in seen[:3])
    assert seen[3] == [*range(len(ppl.Corpus.read(data)))]


@pytest.mark.slow
@pytest.mark.parametrize("guide_class", [Flow, Structured])
def test_copies_of_a_text_get_one_posterior_in_any_company(make_pair, guide_class):
    model, _ = make_pair()
    shake(guide := guide_class(model, **SMALL_GUIDE))
    run, texts = ppl.Run(model, guide), [TEXTS[0], *TEXTS[1:20], TEXTS[0]]
    both, alone = run.posterior(texts), run.posterior(texts[:1])
    for site in ("z_t", "z"):
        means = getattr(both, site).mean
        for other in (means[-1], getattr(alone, site).mean[0]):
            assert torch.allclose(means[0], other, rtol=1e-5, atol=1e-5)  # a batch rounds otherwise
    assert not torch.equal(alone.z_t.draws, run.posterior(texts[:1], seed=1).z_t.draws)
    coherence = analysis.surprise(run, texts).coherence
    assert coherence.iloc[0] == coherence.iloc[-1]
