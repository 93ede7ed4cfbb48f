"""Every public name has a docstring with its arguments, and an example that gives what it shows."""

import dataclasses
import doctest
import inspect
import re
import shutil
from pathlib import Path

import griffe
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
ROOT = Path(__file__).parent.parent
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


def public_methods():
    """The reference lists them under their classes."""
    page = (ROOT / "docs/reference/python.md").read_text(encoding="utf-8")
    for owner, members in re.findall(r"^::: .*\.(\w+)\n(?: .*\n)* +members: \[(.*)\]", page, re.M):
        for name in members.replace('"', "").split(", "):
            if callable(method := getattr(PUBLIC[owner], name)):
                yield f"{owner}.{name}", method


CALLABLES = PUBLIC | dict(public_methods())


def names_in(section, docstring):
    """Several may share a line."""
    sections = griffe.Docstring(docstring or "").parse("google", warnings=False)
    lines = [line for each in sections if each.kind == section for line in each.value]
    return [name.strip(" *") for line in lines for name in line.name.split(",")]


def faults_of(subject):
    """The arguments that its `Args:` leaves out, and the names there that are no arguments."""
    described, function = names_in("parameters", subject.__doc__), subject
    is_record = dataclasses.is_dataclass(subject) or hasattr(subject, "_fields")
    if is_record:
        described = described or names_in("attributes", subject.__doc__)
    elif inspect.isclass(subject):
        function = subject.__init__
        described += names_in("parameters", function.__doc__)
    arguments = [name for name in inspect.signature(function).parameters if name != "self"]
    # A constructor that comes from a library, such as an exception's, is described there.
    is_ours = getattr(function, "__module__", "").startswith(("ppl_models", __name__))
    return (
        [name for name in arguments if is_ours and name not in described],
        [name for name in described if name not in arguments],
    )


@pytest.mark.parametrize("name", CALLABLES)
def test_a_docstring_describes_exactly_the_arguments(name):
    assert faults_of(CALLABLES[name]) == ([], [])


def test_the_check_of_arguments_can_fail():
    class Sampler:
        """Draws `n` times with a seed.

        Args:
            seeds: One for each draw.
        """

        def __init__(self, n, seed): ...

        def draw(self, n, low, high, *, top_k, **options):
            """Draw `n` numbers.

            Args:
                low, high: The range, which holds
                    top_k: this line only goes on from the last.
                options: Any others.

            Returns:
                n: The numbers.
            """

    assert faults_of(Sampler) == (["n", "seed"], ["seeds"])
    assert faults_of(Sampler.draw) == (["n", "top_k"], [])
    assert faults_of(lambda undocumented: None) == (["undocumented"], [])
    assert {"fit", "HTHVAE", "Corpus.read", "TextVAE.keep", "Run.evaluate"} <= CALLABLES.keys()
