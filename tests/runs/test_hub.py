"""Sharing a run. A stand-in for the Hub fills a cache, which the real client reads offline."""

import hashlib
import shutil
from types import SimpleNamespace
from unittest import mock

import datasets
import huggingface_hub
import pytest
from safetensors.torch import load_file

import ppl_models as ppl
from helpers import SMALL, SMALL_GUIDE, same_weights, snapshot, stories
from ppl_models.guides import MeanField

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    repos, api = {}, mock.create_autospec(huggingface_hub.HfApi, instance=True)

    def create(name, private, exist_ok):
        repos.setdefault(name, SimpleNamespace(private=private, siblings=[], commits=[]))
        return SimpleNamespace(repo_id=name)

    def upload(repo_id, folder_path, **_):
        commits, cache = repos[repo_id].commits, tmp_path / "cache"
        commit = hashlib.sha1(bytes([len(commits)])).hexdigest()
        root = cache / f"models--{repo_id.replace('/', '--')}"
        commits.append(shutil.copytree(folder_path, root / "snapshots" / commit))
        (root / "refs").mkdir(exist_ok=True)
        (root / "refs" / "main").write_text(commit)
        return SimpleNamespace(commit_url=commit)

    api.create_repo.side_effect, api.upload_folder.side_effect = create, upload
    api.model_info.side_effect = repos.__getitem__
    monkeypatch.setattr(huggingface_hub, "HfApi", lambda: api)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    return repos


def test_a_pushed_run_loads_by_its_name_and_holds_nothing_private(
    hub, decoder, encoder, tmp_path, command
):
    (data := tmp_path / "secret.txt").write_text("\n".join(stories(12)))
    model, corpus = ppl.HTHVAE(decoder, **SMALL), ppl.Corpus.read(data)
    guide = MeanField(model, encoder=encoder, **SMALL_GUIDE)
    run = ppl.fit(model, guide, corpus, steps=1, topic_steps=1, out="run", progress=False)
    scores = run.evaluate(["A dog."], estimator="is", particles=2)
    first, weights = run.push_to_hub("someone/stories", scores=scores), snapshot(model)
    (folder,) = hub["someone/stories"].commits
    assert hub["someone/stories"].private
    files = [each for each in folder.rglob("*") if each.is_file()]
    assert "training.safetensors" not in [each.name for each in files]
    for private in (str(tmp_path.parent), "secret", corpus.fingerprint[:16]):
        assert [each for each in files if private.encode() in each.read_bytes()] == []
    assert not len(load_file(next(folder.glob("*/weights.safetensors")))["trained_on"])
    card = huggingface_hub.ModelCard.load(folder / "README.md")
    assert card.data.library_name == "ppl-models"
    for words in ('ppl.load("someone/stories")', f"{scores.perplexity:.2f}", "global_dim: 3"):
        assert words in card.text
    assert model.trained_on  # the run itself is as it was

    ppl.fit(model, guide, corpus, steps=2, topic_steps=2, valid_size=0, progress=False)
    run.push_to_hub("someone/stories")
    assert same_weights(snapshot(ppl.load("someone/stories").model), snapshot(model))
    old = ppl.load("someone/stories", revision=first)
    assert same_weights(snapshot(old.model), weights)
    assert old.evaluate(["A dog."], estimator="is", particles=2).perplexity == scores.perplexity
    assert len(command("generate", f"someone/stories@{first}", "--max-length", 3)["texts"]) == 3
    words = ["train", "ht-hvae", data, "--from", "someone/stories", "--out", "more", "--steps", 1]
    assert command(*words)["steps"] == 1


def test_a_local_folder_wins_and_a_mistyped_one_is_not_looked_up(hub, make_pair):
    ppl.Run(*make_pair()).push_to_hub("runs/a")
    ppl.Run(*make_pair(ppl.LM)).save("runs/b")
    with pytest.raises(ppl.InputError, match="does not exist"):
        ppl.load("runs/a")
    assert ppl.load("hf://runs/a").model.kind == "ht-hvae"
    shutil.move("runs/b", "runs/a")
    assert ppl.load("runs/a").model.kind == "lm"
    with pytest.raises(ppl.InputError, match="is a local path"):
        ppl.load("runs/a", revision="main")
    with pytest.raises(ppl.InputError, match="the Hub did not give it"):
        ppl.load("nobody/nothing")


def test_a_public_repository_or_another_models_is_not_written_by_accident(hub, make_pair):
    run = ppl.Run(*make_pair(ppl.LM))
    run.push_to_hub("someone/open", private=False)
    with pytest.raises(ppl.InputError, match="is public"):
        run.push_to_hub("someone/open")
    hub["someone/open"].siblings = [SimpleNamespace(rfilename="model.safetensors")]
    with pytest.raises(ppl.InputError, match="not a run's"):
        run.push_to_hub("someone/open", private=False)
    assert len(hub["someone/open"].commits) == 1


def test_a_corpus_takes_a_dataset():
    columns = {"text": ["A dog.", None, "A cat."], "label": [1, 0, -1], "n": [1, None, 3]}
    dataset = datasets.Dataset.from_dict(columns).cast_column(
        "label", datasets.ClassLabel(names=["bad", "good"])
    )
    corpus = ppl.Corpus(dataset.select([2, 1, 0]))
    assert (corpus.texts, corpus.skipped) == (["A cat.", "A dog."], [(1, "empty")])
    assert [d.fields for d in corpus] == [{"label": None, "n": 3}, {"label": "good", "n": 1}]
    with pytest.raises(ppl.InputError, match='no column "text"'):
        ppl.Corpus(dataset.rename_column("text", "body"))
    with pytest.raises(ppl.InputError, match="Choose a split"):
        ppl.Corpus.from_dataset(datasets.DatasetDict(train=dataset))


def test_a_moved_folder_is_hidden_and_a_scripts_training_is_remembered(hub, decoder):
    shutil.copytree(decoder, "clients/secret")
    model = ppl.HVAE("clients/secret", lstm_width=8, common_tokens=20)
    run = ppl.Run(model, ppl.guides.DocumentGuide(model, **SMALL_GUIDE), trained_on=stories(70))
    shutil.rmtree("clients")
    run.push_to_hub("someone/script")
    files = [each for each in hub["someone/script"].commits[0].rglob("*") if each.is_file()]
    assert [each for each in files if b"secret" in each.read_bytes()] == []
    shared = ppl.load("someone/script")
    ppl.fit(shared.model, shared.guide, stories(8), steps=1, valid_size=0, progress=False)
    assert shared.model.decoder.shortlist.rows.equal(model.decoder.shortlist.rows)
