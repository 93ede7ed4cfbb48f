"""Sharing a run. A stand-in for the Hub fills a cache, which the real client reads offline."""

import hashlib
import io
import shutil
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import datasets
import huggingface_hub
import pytest
from safetensors.torch import load_file

import ppl_models as ppl
from helpers import (
    SMALL,
    SMALL_GUIDE,
    byte_tokenizer,
    same_weights,
    save_network,
    shake,
    snapshot,
    stories,
)
from ppl_models.data.seen import trained_on
from ppl_models.guides import MeanField

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    repos, api = {}, mock.create_autospec(huggingface_hub.HfApi, instance=True)

    def create(name, private, exist_ok):
        repos.setdefault(name, SimpleNamespace(private=private, siblings=[], commits=[]))
        return SimpleNamespace(repo_id=name)

    def upload(repo_id, folder_path, delete_patterns=(), **_):
        commits, cache = repos[repo_id].commits, tmp_path / "cache"
        commit = hashlib.sha1(bytes([len(commits)])).hexdigest()
        root = cache / f"models--{repo_id.replace('/', '--')}"
        snapshot = root / "snapshots" / commit
        if commits:
            shutil.copytree(commits[-1], snapshot)
        for old in [each for pattern in delete_patterns for each in snapshot.glob(pattern)]:
            shutil.rmtree(old) if old.is_dir() else old.unlink()
        commits.append(shutil.copytree(folder_path, snapshot, dirs_exist_ok=True))
        names = (each.relative_to(snapshot) for each in snapshot.rglob("*") if each.is_file())
        repos[repo_id].siblings = [SimpleNamespace(rfilename=each.as_posix()) for each in names]
        (root / "refs").mkdir(exist_ok=True)
        (root / "refs" / "main").write_text(commit)
        return SimpleNamespace(commit_url=commit)

    api.create_repo.side_effect, api.upload_folder.side_effect = create, upload
    api.update_repo_settings.side_effect = lambda name, **new: vars(repos[name]).update(new)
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
    assert trained_on(model)  # the run itself is as it was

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


def test_a_path_is_never_looked_up_on_the_hub(hub, make_pair):
    ppl.Run(*make_pair(ppl.LM)).push_to_hub("runs/a")
    assert ppl.load("runs/a").model.kind == "lm"
    with pytest.raises(ppl.InputError, match=r"is not a run: it does not exist\.$"):
        ppl.load(Path("runs/a"))


def test_a_private_repository_becomes_public_once_that_push_has_worked(hub, make_pair):
    run, api = ppl.Run(*make_pair(ppl.LM)), huggingface_hub.HfApi()
    for _ in range(2):
        run.push_to_hub("someone/lm")
    failing = mock.patch.object(api, "upload_folder", side_effect=OSError("no room"))
    with failing, pytest.raises(ppl.InputError, match="no room"):
        run.push_to_hub("someone/lm", private=False)
    assert hub["someone/lm"].private
    run.push_to_hub("someone/lm", private=False)
    assert not hub["someone/lm"].private


@pytest.mark.parametrize(
    "edit",
    [
        lambda _: "# Mój model\n".encode(),
        lambda _: "# Modèle\n".encode("cp1252"),
        lambda card: card + b"Please cite me.\n",
        lambda card: card.replace(b"tags:", b"license: mit\ntags:"),
    ],
)
def test_a_push_renews_its_own_card_and_keeps_a_users_words(hub, make_pair, recwarn, edit):
    ppl.Run(*make_pair()).push_to_hub("someone/run")
    commits, run = hub["someone/run"].commits, ppl.Run(*make_pair(ppl.LM))
    run.push_to_hub("someone/run")
    card = (commits[-1] / "README.md").read_bytes()
    assert b"`lm`" in card
    assert not [each for each in recwarn if "README" in str(each.message)]

    (commits[-1] / "README.md").write_bytes(edit(card))
    with pytest.warns(UserWarning, match="keeps its README.md"):
        run.push_to_hub("someone/run")
    assert (commits[-1] / "README.md").read_bytes() == edit(card)
    assert (commits[-1] / "run-card.md").read_bytes() == card


def test_a_tokenizer_survives_a_machine_whose_encoding_is_not_utf_8(hub, tmp_path, monkeypatch):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"eos_token": (end := "<\uff5cend\u2581of\u2581text\uff5c>")})
    run = ppl.Run(ppl.LM(save_network(tmp_path / "decoder", "gpt2", tokenizer)))
    monkeypatch.setattr(io, "text_encoding", lambda given, *_: given or "cp1252")  # as on Windows
    run.push_to_hub("someone/lm")
    shared = ppl.load("someone/lm").model.decoder.tokenizer
    assert shared.backend.eos_token == end
    assert shared.fingerprint == run.model.decoder.tokenizer.fingerprint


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
    shake(model)  # as a script's training would
    run = ppl.Run(model, ppl.guides.DocumentGuide(model, **SMALL_GUIDE), trained_on=stories(70))
    shutil.rmtree("clients")
    run.push_to_hub("someone/script")
    files = [each for each in hub["someone/script"].commits[0].rglob("*") if each.is_file()]
    assert [each for each in files if b"secret" in each.read_bytes()] == []
    shared = ppl.load("someone/script")
    ppl.fit(shared.model, shared.guide, stories(8), steps=1, valid_size=0, progress=False)
    assert shared.model.decoder.shortlist.rows.equal(model.decoder.shortlist.rows)
