"""A long document is one row of every result, and one draw in every interval."""

import h5py
import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from matplotlib.figure import Figure
from pyro.distributions import Categorical, Normal
from scipy import stats

import ppl_models as ppl
from helpers import SMALL, SMALL_GUIDE, TOPICS, planted, shake, stories, topic_of
from ppl_models import analysis
from ppl_models.analysis.collapse import _donors
from ppl_models.analysis.contrast import contrast_of
from ppl_models.analysis.sampling import Mean
from ppl_models.cli.main import main
from ppl_models.data.config import LengthConfig
from ppl_models.data.corpus import Corpus
from ppl_models.guides import MeanField
from ppl_models.run import encode

pytestmark = pytest.mark.filterwarnings("ignore:Split", "ignore::ppl_models.LooseWarning")

TEXTS = ["\n".join(stories(1 + 3 * (n % 4), n)) for n in range(12)]
FRAME = pd.DataFrame({"text": TEXTS, "kind": ["a", "b"] * 6, "year": range(12)})
QUICK = {"estimator": "is", "particles": 2, "progress": False}


@pytest.fixture(scope="module")
def run(decoder):
    torch.manual_seed(0)
    model = ppl.HTHVAE(decoder, **SMALL, clusters=2)
    shake(model, guide := MeanField(model, **SMALL_GUIDE))
    return ppl.Run(model, guide)


@pytest.fixture(scope="module")
def forms(run, tmp_path_factory, decoder):
    folder, raw = tmp_path_factory.mktemp("long"), Corpus.from_pandas(FRAME)
    FRAME.to_json(source := folder / "a.jsonl", orient="records", lines=True)
    assert main(["prepare", str(source), "--decoder", decoder, "--out", str(folder / "a.h5")]) == 0
    kept = run.model.keep(raw)
    # The first pieces come first, so that the documents keep their order. The others are reversed.
    firsts = np.unique(kept.rows, return_index=True)[1]
    scattered = kept.take([*firsts, *np.setdiff1d(range(len(kept)), firsts)[::-1]])
    prepared = Corpus.read(folder / "a.h5")
    return {"raw": raw, "kept": kept, "prepared": prepared, "scattered": scattered}


def results_of(run, corpus):
    posterior, scores = run.posterior(corpus), run.evaluate(corpus, **QUICK)
    contrast = analysis.contrast(run, corpus, "kind", "a", k=3)
    odd, surprise = analysis.outliers(run, corpus), analysis.surprise(run, corpus)
    by_document = {
        "embed": run.embed(corpus),
        "clusters": run.clusters(corpus).numpy(),
        "topics": contrast.topics.probabilities,
        "the prior's topics": analysis.topics(run, corpus).probabilities,
        "scores": scores.per_document,
        "posterior": posterior.to_pandas(),
        "outliers": odd.table,
        "coherence": surprise.coherence.reset_index(),
    }
    assert {len(each) for each in by_document.values()} == {len(TEXTS)}
    assert (scores.documents, sum(contrast.sizes)) == (len(TEXTS), len(TEXTS))
    others = {
        "contrast": contrast.table,
        "shares": contrast.topics.shares("year", bins=2),
        "quotes": contrast.topics.tables()["Topics"],
        "sentences": posterior.to_pandas("z"),
        "odd sentences": odd.sentences,
        "surprise": surprise.sentences,
        "nearest": analysis.nearest(posterior, row=3).table,
        "errors": [scores.perplexity_se, *analysis.dependence(posterior).z_t],
    }
    return {name: pd.DataFrame(each) for name, each in (by_document | others).items()}


@pytest.mark.filterwarnings("error:The corpus was prepared")
def test_every_result_is_the_same_however_the_corpus_was_read(run, forms):
    wanted, *others = (results_of(run, corpus) for corpus in forms.values())
    for found in others:
        for name, table in wanted.items():
            pd.testing.assert_frame_equal(found[name], table, obj=name, rtol=1e-3, atol=1e-4)


def test_a_documents_score_is_the_sum_of_its_pieces_scored_alone(run):
    kept, options = run.model.keep(TEXTS[1:3]), {"particles": 2, "temperatures": 2}
    whole = run.evaluate(TEXTS[1:3], **options, progress=False)
    alone = run.evaluate(kept.texts, **options, progress=False).per_document
    pd.testing.assert_frame_equal(whole.per_piece, alone.assign(row=kept.rows))
    for row, found in whole.per_document.iterrows():
        own = alone[kept.rows == row]
        for name in ("tokens", "bytes", "sentences", "log_likelihood", "elbo", "kl_local"):
            assert found[name] == pytest.approx(own[name].sum())
        assert found.log_likelihood_se == pytest.approx(np.linalg.norm(own.log_likelihood_se))
        assert found.perplexity == pytest.approx(np.exp(-found.log_likelihood / found.tokens))
        assert (found.ess, found.loose) == (own.ess.min(), own.loose.any())
    assert whole.rows()["documents"].startswith(f"2 in {len(kept)} pieces")


def test_documents_of_two_files_stay_apart_though_their_rows_are_equal(run):
    texts = [TEXTS[3], TEXTS[7], TEXTS[3]]
    files = Corpus(each for text in texts for each in run.model.keep([text]))
    assert run.embed(files) == pytest.approx(run.embed(texts), abs=1e-5)
    ours, theirs = (run.evaluate(each, **QUICK) for each in (files, texts))
    assert (ours.documents, ours.perplexity_se) == (3, pytest.approx(theirs.perplexity_se))
    assert len(analysis.surprise(run, files).shaded()) == 3
    with pytest.raises(ppl.InputError, match="3 documents of this posterior have the row 0"):
        analysis.nearest(run.posterior(files), row=0)


def test_a_whole_posterior_joins_every_site(run):
    posterior = run.posterior(TEXTS[:4], draws=4000)
    whole = posterior.whole()
    assert whole.corpus.texts == TEXTS[:4]
    assert whole.z_t.draws.mean(0) == pytest.approx(whole.z_t.mean, abs=0.1)
    assert whole.z_t.draws.std(0) == pytest.approx(whole.z_t.scale, rel=0.06)
    assert torch.equal(torch.cat(whole.z.mean), torch.cat(posterior.z.mean))
    assert [" ".join(each).split() for each in whole.sentences] == [t.split() for t in TEXTS[:4]]
    by_row = posterior.labels("z").groupby("row").position
    assert by_row.agg(list).tolist() == [[*range(len(each))] for each in whole.sentences]
    drawn = analysis.plot_map(posterior, ax=Figure().subplots()).collections[0]
    assert len(drawn.get_offsets()) == 4
    path = analysis.plot_path(posterior, 3, ax=Figure().subplots()).lines[0]
    assert len(path.get_xdata()) == len(whole.sentences[3])


def test_encode_writes_whole_documents_across_its_blocks(run, forms, tmp_path, monkeypatch):
    monkeypatch.setattr(encode, "_BLOCK", 3)
    run.encode(forms["scattered"], tmp_path / "a.h5", draws=2, progress=False)
    posterior = run.posterior(forms["raw"], draws=2)
    whole, is_piece = posterior.whole(), [each.piece is not None for each in posterior.corpus]
    draws = whole.z_t.draws.transpose(0, 1).numpy()
    with h5py.File(tmp_path / "a.h5") as file:
        assert file["documents/text"].asstr()[:].tolist() == TEXTS
        assert file["z_t/draws"][:] == pytest.approx(draws, abs=1e-5)
        assert file["sentences/document"][:].tolist() == whole.labels("z").row.tolist()
        assert file["sentences/position"][:].tolist() == whole.labels("z").position.tolist()
        assert file["pieces/document"][:].tolist() == posterior.corpus.rows[is_piece].tolist()
        assert file["pieces/z_t/mean"][:] == pytest.approx(
            posterior.z_t.mean[is_piece].numpy(), abs=1e-5
        )


def test_a_mean_has_the_error_of_a_bootstrap_over_documents():
    random = np.random.default_rng(0)
    sizes = random.integers(1, 20, 200)
    sources = np.repeat(range(200), sizes)
    values = random.normal(size=200)[sources] + random.normal(size=len(sources))
    data = (np.bincount(sources, values), sizes)
    wanted = stats.bootstrap(data, lambda a, n: a.sum() / n.sum(), paired=True, random_state=1)
    assert Mean.of(values, sources).se == pytest.approx(wanted.standard_error, rel=0.03)
    assert Mean.of(values) == pytest.approx((values.mean(), stats.sem(values)))
    assert not Mean.of([5.0, 5.1], [7, 7]).exceeds(0)


def test_repeating_each_text_within_itself_makes_collapse_no_surer(run):
    short = [" ".join(stories(9, seed)).split(". ")[0] + "." for seed in range(8)]
    sizes = [len(run.model.decoder.tokenizer.encoding(each).tokens) for each in Corpus(short)]
    long = Corpus(
        each
        for text, size in zip(short, sizes, strict=True)
        for each in run.model.keep([[text] * 4], split_long=True, max_tokens=size)
    )
    assert long.texts == [text for text in short for _ in range(4)]
    once, often = (analysis.collapse(run, each, progress=False) for each in (short, long))
    assert (often.documents, often.pieces, often.decoded) == (8, 32, 8)
    for name in ("rate", "distortion"):
        assert getattr(often, name) == pytest.approx(getattr(once, name), rel=1e-4)
    assert often.z.kl == pytest.approx(once.z.kl, rel=1e-4)
    pd.testing.assert_frame_equal(often.by_position, once.by_position)
    assert "nats a piece, over 8 documents in 32 pieces" in repr(often)
    with pytest.raises(ppl.InputError, match="2 documents or more, not 1"):
        analysis.collapse(run, TEXTS[3:4])


def test_a_shuffled_latent_is_from_another_document():
    sources = np.array([0] * 9 + [1, 1, 2])
    assert all(sources[at] != sources[donor] for at, donor in _donors(sources).items())


def test_the_errors_of_guides_are_over_documents(run, forms):
    other, some = MeanField(run.model, **SMALL_GUIDE), forms["scattered"].head(4)
    table = ppl.compare(run.model, {"a": run.guide, "b": other}, some, **QUICK)
    a, b = (ppl.Run(run.model, g).evaluate(some, **QUICK).per_piece for g in (run.guide, other))
    gaps = (b[["elbo", "log_likelihood"]] - a[["elbo", "log_likelihood"]]).groupby(a.row).sum()
    assert table.loc["b", ["elbo_se", "se"]].tolist() == pytest.approx(stats.sem(gaps))
    found = analysis.guide_quality(run, some, refine=1, **QUICK)
    assert found.per_document.row.tolist() == [0, 1, 2, 3]
    assert found.gap.se == pytest.approx(stats.sem(found.per_document.kl_to_posterior))


def test_under_annealing_compare_gives_the_estimates_own_error():
    model = ppl.LinearGaussian()
    data, guides = model.sample(3), {name: MeanField(model, **SMALL_GUIDE) for name in "ab"}
    options = {"estimator": "ais", "particles": 16, "progress": False}
    table = ppl.compare(model, guides, data, **options)
    each = ppl.Run(model, guides["a"]).evaluate(data, **options).per_document.log_likelihood_se
    assert table.se.tolist() == pytest.approx([np.linalg.norm(each) / 3] * 2)
    assert table.se.min() > 0


class Lengths(torch.nn.Module):
    """A model that counts no tokens, and so is measured by its density."""

    def __init__(self, keeper, loc):
        super().__init__()
        vars(self)["keeper"] = keeper
        self.loc = torch.nn.Parameter(torch.tensor(loc))

    def keep(self, data):
        return self.keeper.filter_by_length(data, LengthConfig.parse({}))

    def collate(self, documents):
        return torch.tensor([float(len(each.text)) for each in documents])

    def forward(self, batch):
        with pyro.plate("documents", len(batch)):
            c = pyro.sample("c", Categorical(torch.ones(3)), infer={"enumerate": "parallel"})
            pyro.sample("x", Normal(self.loc * c, 50.0), obs=batch)


def test_a_difference_in_density_resamples_documents(run):
    ours, theirs = (ppl.Run(Lengths(run.model, loc)).evaluate(TEXTS) for loc in (90.0, 20.0))
    gaps = (ours.per_piece - theirs.per_piece.astype(float)).log_likelihood
    by_row = gaps.groupby(ours.per_piece.row).sum().to_numpy(float)
    wanted = stats.bootstrap((by_row,), np.mean, method="percentile", random_state=1)
    assert ours.against(theirs) == pytest.approx(
        (by_row.mean(), *wanted.confidence_interval), rel=0.06
    )


def test_a_discrete_site_joins_to_shares_and_states(run):
    whole = ppl.Run(Lengths(run.model, 90.0)).posterior(TEXTS).whole()
    assert whole.c.mean.sum(1) == pytest.approx(torch.ones(12))
    assert whole.c.draws.shape == (16, 12) and whole.c.draws.dtype == torch.long


def test_norberts_scores_fillings_and_densities_are_of_whole_documents(bert):
    texts = [" ".join(stories(30, 1)), "A dog follows the map.", " ".join(stories(25, 2))]
    options = {"steps": 1, "first_steps": 0, "gmvae_steps": 1, "progress": False}
    run = ppl.fit(ppl.NoRBERT(bert, hidden=8, components=2), None, stories(20), **options)
    kept = run.model.keep(texts)
    whole, alone = (run.evaluate(each, progress=False) for each in (texts, kept.texts))
    assert whole.documents == len(whole.texts) == 3 < alone.documents
    assert (whole.bleu, whole.accuracy) == pytest.approx((alone.bleu, alone.accuracy))
    summed = alone.per_document.assign(row=kept.rows).groupby("row", as_index=False).sum()
    pd.testing.assert_frame_equal(whole.per_document, summed)
    # One document has no spread, however many pieces it has.
    one = [run.evaluate(texts[:1], output=each, progress=False) for each in ("mean", "noisy")]
    assert all(low == high for _, low, high in one[0].against(one[1]).values())
    filled = run.impute(kept[::-1], masking="b1", samples=2, progress=False)
    assert [each.row for each in filled] == [2, 2, 1, 1, 0, 0]
    assert len(filled[-1].template.split()) == len(texts[0].split())
    tokens = run.log_density(kept[::-1]).tokens
    assert tokens[tokens.row == 0].position.tolist() == [*range(summed.tokens[0])]
    assert tokens[tokens.row == 0].token.tolist()[:2] == texts[0].lower().split()[:2]


def reader(batch):
    """z_t is at the corner of a text's topic."""
    words = [each.text.split() for each in batch.documents]
    counts = torch.tensor([[sum(map(w.count, own)) for own in TOPICS.values()] for w in words])
    with pyro.plate("documents", len(batch)):
        pyro.sample("z_t", Normal(2 * counts / counts.sum(1, keepdim=True), 0.2).to_event(1))
        pyro.sample("z", Normal(torch.zeros(*batch.sentence_mask.shape, 2), 1.0).to_event(2))


@pytest.fixture(scope="module")
def speeches(run):
    """Each is of one topic, but for its opening and its close."""
    texts, names = planted(400)
    by_topic = {
        name: [t for t, n in zip(texts, names, strict=True) if n == name] for name in TOPICS
    }
    random, speeches = np.random.default_rng(0), []
    for at in range(45):
        own, other = (by_topic[[*TOPICS][(at + step) % 3]] for step in (0, 1))
        speeches.append([random.choice(other), *random.choice(own, 7), random.choice(other)])
    return run.model.keep([[*map(str, each)] for each in speeches])


def test_a_coin_flip_seldom_differs_after_keep(make_pair, speeches):
    run, excluded = ppl.Run(make_pair()[0], reader), []
    found = analysis.topics(run, speeches, 3)
    for seed in range(100):
        heads = (np.random.default_rng(seed).random(45) < 0.5)[found.rows]
        table = contrast_of(found, {"heads": heads, "tails": ~heads}, None).table
        excluded += [*((table.low > 0) | (table.high < 0))]
    assert len(speeches) > 5 * 45 and np.mean(excluded) < 0.09


def test_a_typical_documents_quote_is_its_own_and_of_its_topic(make_pair, speeches):
    run = ppl.Run(make_pair()[0], reader)
    found, whole = analysis.topics(run, speeches, 3), speeches.whole().texts
    shown = found.tables()["Topics"]["a typical document"]
    for (row, *_), quote, cell in zip(found.table.examples, found.quotes, shown, strict=True):
        assert quote in whole[row] and topic_of(quote) == topic_of(whole[row])
        assert cell.startswith(f"Row {row}. {quote[:40]}")


def test_the_commands_and_the_report_count_documents(run, tmp_path, command):
    FRAME.to_csv(data := tmp_path / "a.csv", index=False)
    run.save(folder := tmp_path / "run")
    assert command("encode", folder, data, "--out", tmp_path / "a.h5")["documents"] == 12
    compared = command("compare", folder, data, "--estimator", "is", "--particles", 1, "--limit", 4)
    assert compared["documents"] == 4
    found = command("analyze", folder, data, "--decoded", 3, "--out", tmp_path / "a.html")
    assert found["documents"] == len(found["outliers"]) == 12
    assert "on 12 documents in " in (tmp_path / "a.html").read_text(encoding="utf-8")
