import json

import arviz
import h5py
import numpy as np
import pandas as pd
import pyro
import pytest
import torch

import ppl_models as ppl
from helpers import stories
from ppl_models.guides import Exact
from ppl_models.run import encode

pytestmark = pytest.mark.filterwarnings("ignore:Skipped")
TEXTS = [*stories(4), "", "Café <b>\0. Two.", *stories(3, seed=1)]
ROWS = [0, 1, 2, 3, 5, 6, 7, 8]


@pytest.fixture
def corpus(tmp_path):
    frame = pd.DataFrame({"text": TEXTS, "row": [f"r{at}" for at in range(9)], "stars": range(9)})
    frame.to_json(tmp_path / "data.jsonl", orient="records", lines=True)
    return ppl.Corpus.read(tmp_path / "data.jsonl")


def test_draws_are_joint_and_have_the_exact_moments():
    model = ppl.LinearGaussian()
    documents = model.sample(3, sentences=(2, 4))
    found = ppl.Run(model, Exact(model)).posterior(documents, draws=4000)
    for at, x in enumerate(documents):
        draws = torch.cat([found.z_t.draws[:, at], found.z.draws[at].flatten(1)], 1).double()
        exact = model.posterior(x)
        torch.testing.assert_close(draws.mean(0), exact.mean, atol=0.05, rtol=0)
        torch.testing.assert_close(draws.T.cov(), exact.covariance_matrix, atol=0.05, rtol=0)


def test_tables_tie_each_vector_to_its_text_and_columns(make_pair, corpus):
    run = ppl.Run(*make_pair(shaken=True))
    found = run.posterior(corpus, draws=5)
    documents, sentences = found.to_pandas(), found.to_pandas("z")
    assert documents.row.tolist() == documents.stars.tolist() == ROWS
    assert documents["row (data)"][4] == "r5"
    alone, own = run.posterior([TEXTS[5]]), sentences[sentences.stars == 5]
    assert own.text.tolist() == ["Café <b>\0.", "Two."] and own.position.tolist() == [0, 1]
    assert own.filter(like="mean_").to_numpy() == pytest.approx(alone.z.mean[0].numpy(), abs=1e-5)
    assert "<b>\0" not in found._repr_html_() and "&lt;b&gt;" in found._repr_html_()

    draws = found.to_arviz()
    assert draws.posterior.z_t.dims == ("chain", "draw", "document", "global_dim")
    assert np.array_equal(draws.posterior.z_t.sel(document=5)[0], found.z_t.draws[:, 4])
    assert np.array_equal(draws.posterior.z[0, :, own.index], found.z.draws[4])
    summary = arviz.summary(draws, var_names=["z_t"], kind="stats", round_to="none")
    assert summary["mean"].tolist() == pytest.approx(found.z_t.draws.mean(0).flatten(), abs=1e-5)


def test_encode_writes_the_same_in_blocks(make_pair, corpus, tmp_path, monkeypatch, command):
    monkeypatch.setattr(encode, "_BLOCK", 3)
    monkeypatch.chdir(tmp_path)
    (run := ppl.Run(*make_pair(shaken=True))).save("run")
    words, wanted = ["encode", "run", "data.jsonl", "--out", "z.h5"], run.posterior(corpus)
    sentences = wanted.to_pandas("z")
    assert command(*words, "--draws", 2)["sentences"] == len(sentences)
    with h5py.File("z.h5") as file:
        assert file["documents/row"][:].tolist() == ROWS
        assert file["documents/text"].asstr()[4] == "Café <b>␀. Two."
        assert json.loads(file["documents/fields"][4]) == {"row": "r5", "stars": 5}
        assert np.take(ROWS, file["sentences/document"]).tolist() == sentences.row.tolist()
        assert file["z_t/scale"][:] == pytest.approx(wanted.z_t.scale.numpy(), abs=1e-5)
        assert file["z/mean"][:] == pytest.approx(torch.cat(wanted.z.mean).numpy(), abs=1e-5)
        assert file["z/draws"].shape == (len(sentences), 2, run.model.local_dim)
        assert (file["skipped/row"][0], file["skipped/reason"][0]) == (4, b"empty")
    assert "--overwrite" in command(*words, fails=True)
    assert ppl.Vectors.read("z.h5", dataset="z_t/mean").dim == run.model.global_dim


class Heavy(torch.nn.Module):
    """Its noise is not normal, so a batch cannot give each document a stream of its own."""

    def forward(self, batch):
        with pyro.plate("documents", len(batch)):
            pyro.sample("z_t", pyro.distributions.Laplace(batch.x[:, 0], 1.0).to_event(1))
            pyro.sample("z", pyro.distributions.Normal(batch.x, 1.0).to_event(2))


@pytest.mark.parametrize("name", ["MeanField", "Structured", "LowRank", "Flow", "Heavy"])
def test_a_documents_draws_are_the_same_in_any_company(name):
    model = ppl.LinearGaussian()
    run = ppl.Run(model, Heavy() if name == "Heavy" else getattr(ppl.guides, name)(model))
    documents = model.sample(4, sentences=(3, 3)) + model.sample(2, sentences=(2, 2))
    together = run.posterior(documents)
    for at, document in enumerate(documents):
        alone = run.posterior([document])
        assert torch.allclose(together.z_t.draws[:, at], alone.z_t.draws[:, 0], atol=1e-5)
        for ours, theirs in zip(together.z, alone.z, strict=True):
            assert torch.allclose(ours[at], theirs[0], atol=1e-5)
