import re
import shutil

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from matplotlib.figure import Figure
from playwright.sync_api import sync_playwright
from pyro.distributions import Normal, TransformedDistribution, transforms

import ppl_models as ppl
from helpers import blobs, stories
from ppl_models import analysis

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
MARKUP = '<img src="no"> <script>document.title=1</script> $5 & $\\frac{'
KINDS = ["_$\\frac{$", "<i>b</i>"]
BROWSER = shutil.which("chromium") or shutil.which("google-chrome")


@pytest.fixture
def folder(tmp_path, monkeypatch, command, decoder):
    monkeypatch.chdir(tmp_path)
    texts = [MARKUP, "w" * 70, *stories(28)]
    frame = pd.DataFrame({"text": texts, "id": range(30), "<kind> $": KINDS * 15})
    frame.to_csv("data.csv", index=False)
    for model in ("ht-hvae", "lm"):
        command("train", model, "data.csv", "--decoder", decoder, "--steps", 2, "--out", model)
    return tmp_path


def test_the_report_of_a_text_model(folder, command):
    words = ["analyze", "ht-hvae", "data.csv", "--out", "a.html"]
    assert "they have: id, <kind> $" in command(*words, "--by", "topic", fails=True)
    found = command(*words, "--lm", "lm", "--guide-documents", 2, "--topics", 3)
    assert "warning" not in command.stderr.replace("warning: The other run", "")
    verdicts, page = found["verdicts"], (folder / "a.html").read_text()
    assert '"<kind> $"' in verdicts["What do the latents hold?"]
    assert [len(found[name]) for name in ("topics", "contrasts", "outliers")] == [3, 3, 30]
    assert "has not trained on" in verdicts["What next?"]
    assert page.index("<h2>What is it about?") < page.index("<h2>What does not belong?")
    assert (
        page.index("<h2>What does not belong?")
        < page.index("Is it collapsed?")
        < page.index("<h2>Training")
        < page.index("<h2>Texts that the model generated")
    )
    assert "gain over lm" in page and "The run trained on" in page
    assert "<script" not in page and "<kind>" not in page
    assert "--overwrite" in command(*words, fails=True)
    assert len(command(*words, "--overwrite", "--by", "id", "--topics", 2)["shares"]) == 2 * 8
    command(*words, "--overwrite", "--limit", 2)
    assert (folder / "a.html").read_text().count("Not measured") == 2
    plain = ["analyze", "lm", "data.csv", "--out", "b.html"]
    assert "has no latents. Leave out topics" in command(*plain, "--topics", 2, fails=True)
    assert [*command(*plain)["verdicts"]] == ["What next?"]
    page = (folder / "b.html").read_text()
    assert (
        "lm has no latents" in page
        and 'class="generated"><b>Generated from the prior.' in page
        and "<img alt=" in page
    )


@pytest.mark.skipif(BROWSER is None, reason="needs Chromium")
def test_the_page_asks_for_nothing_and_fits_a_narrow_window(folder, command):
    command("analyze", "ht-hvae", "data.csv", "--out", "a.html")
    asked, address = [], (folder / "a.html").as_uri()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=BROWSER)
        # Without the page's own policy, which would hide a request that it tried to make.
        page = browser.new_page(viewport={"width": 360, "height": 640}, bypass_csp=True)
        page.on("request", lambda request: asked.append(request.url))
        page.goto(address)
        assert [url for url in asked if not url.startswith("data:")] == [address]
        assert page.title() == "data.csv"
        page.locator(".dot").first.focus()
        assert page.locator(".read:visible").first.inner_text().endswith(MARKUP)
        page.locator(".dot").first.blur()
        page.locator(".dot").last.hover()
        assert page.locator(".read:visible").first.inner_text().startswith("Row 29, in topic")
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        widths = page.evaluate("[...document.images].map(i => i.naturalWidth && i.width)")
        assert len(widths) == 7 and min(widths) > 300


def test_plots_use_the_given_axes_and_keep_labels_as_text(folder):
    run, corpus = ppl.load("ht-hvae"), ppl.Corpus.read("data.csv")
    posterior, found = run.posterior(corpus), analysis.collapse(run, corpus, decoded=2)
    plots = {
        "by kind": (analysis.plot_map, posterior, "<kind> $"),
        "by number": (analysis.plot_map, posterior, "id"),
        "path": (analysis.plot_path, posterior, 3),
        "dimensions": (analysis.plot_kl_by_dimension, found),
        "positions": (analysis.plot_kl_by_position, found),
        "training": (analysis.plot_training, run, "kl"),
    }
    axes = {name: Figure().subplots() for name in plots}
    for name, (plot, *given) in plots.items():
        assert plot(*given, ax=axes[name]) is axes[name]
        assert axes[name].get_xlabel() and axes[name].get_ylabel()
        axes[name].figure.draw_without_rendering()
    assert [text.get_text() for text in axes["by kind"].get_legend().get_texts()] == KINDS
    assert len(axes["by number"].figure.axes) == 2
    assert len(axes["path"].lines[0].get_xdata()) == len(posterior.sentences[3])
    assert axes["dimensions"].lines[0].get_ydata().sum() == pytest.approx(found.z_t.kl.value)
    for result in (found, analysis.surprise(run, corpus[:1]), analysis.nearest(posterior, 0)):
        assert len(repr(result).splitlines()) < 15
        assert not re.search("<(script|img)", result._repr_html_())


def test_reports_of_a_gmvae_and_of_a_layer(tmp_path, monkeypatch, command, bert):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", blobs(300)[0])
    (tmp_path / "data.txt").write_text("\n".join(stories(30)))
    small = ["--components", 4, "--hidden", 8, "--steps", 2]
    command("train", "gmvae", "x.npy", *small, "--out", "gmvae")
    command("train", "norbert", "data.txt", "--encoder", bert, *small, "--out", "deep")
    alone = command("analyze", "gmvae", "x.npy", "--guide-documents", 5, "--out", "a.html")
    assert "4 of its 4 components" in alone["verdicts"]["Is the GMVAE collapsed?"]
    assert "nats a vector" in alone["verdicts"]["Is the guide good?"]
    inside = command("analyze", "deep", "data.txt", "--out", "b.html")
    assert "Rare tokens" in inside["verdicts"]["Is the GMVAE collapsed?"]
    assert "typical" in (tmp_path / "b.html").read_text()


def test_repeated_rows_broken_fields_and_a_guide_with_no_term_for_each_sentence(
    make_pair, tmp_path
):
    model, _ = make_pair()

    def guide(batch):
        whole = Normal(torch.zeros(*batch.sentence_mask.shape, model.local_dim), 1.0).to_event(2)
        with pyro.plate("documents", len(batch)):
            pyro.sample("z_t", Normal(torch.zeros(model.global_dim), 1.0).to_event(1))
            pyro.sample("z", TransformedDistribution(whole, [transforms.AffineTransform(0, 0.5)]))

    corpus = ppl.Corpus([*ppl.Corpus(stories(3)), *ppl.Corpus(stories(3, seed=1))])
    for at, document in enumerate(corpus):
        document.fields["who"] = ["half \ud83d", ["half \ud83d"]][at % 2]
    analysis.report(ppl.Run(model, guide), corpus, tmp_path / "a.html", progress=False)
    page = re.sub('src="[^"]*"', "", (tmp_path / "a.html").read_text(encoding="utf-8"))
    assert "Not measured. surprise takes" in page and not re.search(r"\bnan\b", page)
