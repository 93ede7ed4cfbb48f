"""Every public name has a docstring with an example, and all examples give what they show."""

import doctest
import inspect
import shutil

import pandas as pd
import pyro
import pytest
import torch

import ppl_models as ppl
from helpers import blobs, stories

PUBLIC = {
    name: getattr(package, name)
    for package in (ppl, ppl.guides, ppl.analysis)
    for name in package.__all__
}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def folder(tmp_path_factory, decoder, bert):
    folder = tmp_path_factory.mktemp("examples")
    # A folder takes precedence over a hub name.
    shutil.copytree(decoder, folder / "distilbert/distilgpt2")
    shutil.copytree(bert, folder / "google-bert/bert-base-uncased")
    frame = pd.DataFrame({"body": stories(40), "stars": 4, "kind": ["a", "b"] * 20})
    frame.to_csv(folder / "reviews.csv", index=False)
    return folder


@pytest.mark.parametrize("name", PUBLIC)
def test_the_examples_of(name, folder, tmp_path, monkeypatch):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    labelled, vectors = ppl.Corpus.read("reviews.csv", "body"), blobs(64)[0]
    model, gmvae = ppl.HTHVAE(global_dim=3, local_dim=2), ppl.GMVAE(8, components=2, hidden=8)
    guide, corpus = ppl.guides.MeanField(model, encoder_width=8), labelled[:20]
    run, batch = ppl.Run(model, guide), model.collate(corpus[:4])
    if name == "plot_training":
        run = ppl.fit(model, guide, corpus, steps=2, topic_steps=0)
    gmvae_run = ppl.Run(gmvae, ppl.guides.GMVAEGuide(gmvae))
    names = locals() | {"ppl": ppl, "pyro": pyro, "torch": torch}
    owner = PUBLIC[name]
    parts = [owner]
    if inspect.isclass(owner):
        parts += [each for _, each in inspect.getmembers(owner, inspect.isroutine)]
    assert ">>>" in owner.__doc__
    for part in parts:
        if part is owner or (getattr(part, "__module__", None) or "").startswith("ppl_models"):
            test = doctest.DocTestParser().get_doctest(part.__doc__ or "", names, name, None, 0)
            lines = []
            assert not doctest.DocTestRunner().run(test, out=lines.append).failed, "".join(lines)


@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstring_names_each_argument(name):
    owner = PUBLIC[name]
    function = owner.__init__ if inspect.isclass(owner) else owner
    if (getattr(function, "__module__", None) or "").startswith("ppl_models"):
        parents = getattr(owner, "__mro__", [owner])
        words = " ".join(f"{each.__doc__} {each.__init__.__doc__}" for each in parents)
        assert [each for each in inspect.signature(owner).parameters if each not in words] == []
