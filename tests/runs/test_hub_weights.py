"""A run names the weights that the Hub has. The real client reads a cache that we fill, offline."""

import hashlib
import json
import shutil
from pathlib import Path
from unittest import mock

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

import ppl_models as ppl
from helpers import SMALL, SMALL_GUIDE, same_weights, snapshot, stories
from ppl_models.guides import MeanField
from ppl_models.run.storage import StoredRun

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

GPT, BERT, FIRST, SECOND = "someone/gpt", "someone/bert", "1" * 40, "2" * 40
QUIET = {"progress": False}


def publish(name, folder, commit=FIRST, change=None):
    """Put a network into the cache as a download would. Returns its file of weights."""
    root = Path(huggingface_hub.constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
    file = shutil.copytree(folder, root / "snapshots" / commit) / "model.safetensors"
    if change:
        save_file({key: change(each) for key, each in load_file(file).items()}, file)
    for part in ("refs", "blobs"):
        (root / part).mkdir(exist_ok=True)
    (root / "refs" / "main").write_text(commit)
    file.symlink_to(file.rename(root / "blobs" / hashlib.sha256(file.read_bytes()).hexdigest()))
    return file


@pytest.fixture
def cached(tmp_path, monkeypatch, decoder):
    """The decoder's file of weights in the cache."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    return publish(GPT, decoder)


def copied(folder, file="weights"):
    """The names of the pretrained weights that the run holds itself."""
    names = load_file(next(Path(folder).glob(f"*/{file}.safetensors")))
    return [e for e in names if ".network." in e and "lora_" not in e and "stage." not in e]


def listing(folder):
    return next(Path(folder).glob("*/weights.hub.json"))


def loads_as(folder, saved, **options):
    return same_weights(snapshot(ppl.load(folder, **options).model), snapshot(saved))


def edit(file):
    content = bytearray(file.read_bytes())
    content[-2] ^= 1
    file.write_bytes(content)


def test_a_lora_run_names_its_decoder_and_stays_small(cached):
    model = ppl.LM(GPT, lora_rank=2)
    ppl.Run(model).save("a")
    (network,) = json.loads(listing("a").read_text())
    assert (network["name"], network["revision"]) == (GPT, FIRST)
    assert network["sha256"] == {cached.name: hashlib.sha256(cached.read_bytes()).hexdigest()}
    ppl.load("a").save("b")
    assert copied("a") == copied("b") == [] and loads_as("b", model)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_checkpoints_are_small_and_resume_exactly(cached, precision):
    def trained(out, stop_at=None, **options):
        def stop(record):
            if record["split"] == "train" and record["step"] == stop_at:
                raise RuntimeError("stop")

        torch.manual_seed(0)
        model, data = ppl.LM(GPT, lora_rank=2), stories(12)
        options |= {"steps": 4, "valid_every": 2, "precision": precision, "callbacks": [stop]}
        return ppl.fit(model, None, data[:8], valid=data[8:], out=out, **options, **QUIET)

    whole = trained("whole")
    with pytest.raises(RuntimeError, match="stop"):
        trained("parts", stop_at=3)
    assert copied("parts") == copied("parts", "training") == []
    assert list(Path("parts").glob("*/training.hub.json"))
    assert same_weights(snapshot(trained("parts", resume=True).model), snapshot(whole.model))
    whole.save("saved")
    for folder in ("whole", "parts", "saved"):
        assert copied(folder) == [] and loads_as(folder, whole.model)
    assert ("rounded_to" in listing("saved").read_text()) == (precision != "float32")


def test_a_network_that_was_trained_and_then_frozen_is_stored(cached):
    model = ppl.HTHVAE(GPT, **SMALL)
    guide, options = MeanField(model, **SMALL_GUIDE), {"steps": 2, "valid_size": 0, **QUIET}
    ppl.fit(model, guide, stories(8), topic_steps=0, **options)
    ppl.fit(model, guide, stories(8), freeze_model=True, out="a", **options)
    ppl.Run(model.requires_grad_(False), guide).save("b")
    shutil.rmtree("cache")
    assert loads_as("a", model) and loads_as("b", model)


def test_one_changed_number_and_an_untied_output_layer_are_stored(cached):
    model = ppl.LM(GPT, lora_rank=2)
    network = model.decoder.lm.network
    network.transformer.wpe.weight.data[-1, -1] += 1e-6
    network.lm_head.weight = torch.nn.Parameter(network.lm_head.weight + 1, requires_grad=False)
    ppl.Run(model).save("a")
    assert sorted(name.split(".")[-2] for name in copied("a")) == ["lm_head", "wpe"]
    assert loads_as("a", model)


def test_a_frozen_encoder_is_named_and_from_takes_it(cached, encoder, command):
    publish(BERT, encoder)
    model = ppl.HTHVAE(GPT, lora_rank=2, **SMALL)
    run = ppl.Run(model, MeanField(model, encoder=BERT, **SMALL_GUIDE))
    run.save("a")
    assert copied("a") == []
    assert same_weights(snapshot(ppl.load("a").guide), snapshot(run.guide))
    assert (ppl.Embedder("a").transform(stories(2)) == run.embed(stories(2))).all()
    Path("data.txt").write_text("\n".join(stories(12)))
    command("train", "ht-hvae", "data.txt", "--from", "a", "--out", "b", "--steps", 0)
    assert copied("b") == []


def test_norberts_bert_is_named(cached, bert):
    publish(BERT, bert)
    model = ppl.NoRBERT(BERT)
    ppl.Run(model).save("a")
    assert copied("a") == [] and loads_as("a", model)


def test_the_hub_may_have_fewer_bits(cached, llama):
    publish("someone/llama", llama, change=torch.Tensor.bfloat16)
    model = ppl.LM("someone/llama", lora_rank=2)
    ppl.Run(model).save("a")
    assert copied("a") == [] and loads_as("a", model)


def test_the_revision_is_pinned(cached, decoder):
    model = ppl.LM(GPT, lora_rank=2)
    ppl.Run(model).save("a")
    publish(GPT, decoder, SECOND, change=lambda each: each * 2)
    newer = ppl.LM(GPT, lora_rank=2)
    assert loads_as("a", model) and loads_as("a", model, model=newer)
    ppl.Run(newer).save("b")
    assert copied("b") == [] and FIRST in listing("b").read_text()
    publish(GPT, decoder, third := "3" * 40)  # of equal ones, the main branch's is named
    ppl.Run(model).save("c")
    assert third in listing("c").read_text()


@pytest.mark.parametrize(("harm", "cause"), [(Path.unlink, "are missing"), (edit, "have changed")])
def test_missing_or_changed_weights_are_explained(cached, command, harm, cause):
    run = ppl.Run(ppl.LM(GPT, lora_rank=2))
    run.save("a")
    run.save("whole", self_contained=True)
    weights = snapshot(run.model)
    harm(cached)
    assert StoredRun("a").kind == "lm"
    with pytest.raises(ppl.InputError, match=f'"{GPT}" at revision {FIRST}, which {cause}') as info:
        ppl.load("a")
    assert f"hf download {GPT} model.safetensors --revision {FIRST}" in str(info.value)
    assert cause in command("generate", "a", fails=True)
    assert same_weights(snapshot(ppl.load("whole").model), weights)


@pytest.mark.parametrize("harm", [Path.unlink, edit, lambda file: file.write_text("damaged")])
def test_a_cache_that_is_not_the_hubs_is_not_relied_on(cached, harm):
    ppl.Run(ppl.LM(GPT, lora_rank=2)).save("a")
    run = ppl.load("a")
    harm(cached)
    run.save("b")
    shutil.rmtree("cache")
    assert loads_as("b", run.model)


def test_a_local_folder_is_copied_and_never_stands_in_for_the_hub(cached, decoder):
    ppl.Run(ppl.LM(GPT, lora_rank=2)).save("named")
    shutil.copytree(decoder, GPT)
    model = ppl.LM(GPT, lora_rank=2)
    ppl.Run(model).save("local")
    shutil.rmtree("cache")
    with pytest.raises(ppl.InputError, match="are missing"):
        ppl.load("named")
    shutil.rmtree(GPT)
    assert loads_as("local", model)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (GPT, "/some/folder"),
        (GPT, "../gpt"),
        (FIRST, "main"),
        ("model.safetensors", "../model.safetensors"),
        ("model.safetensors", "pytorch_model.bin"),
        ('"key": "', '"key": "no.'),
        ("[", ""),
    ],
)
def test_a_wrong_list_is_refused(cached, old, new):
    ppl.Run(ppl.LM(GPT, lora_rank=2)).save("a")
    listing("a").write_text(listing("a").read_text().replace(old, new))
    with pytest.raises(ppl.InputError, match="is damaged"):
        ppl.load("a")


def test_the_limit_on_sizes_counts_the_hubs_weights_once(cached, monkeypatch):
    monkeypatch.setattr("ppl_models.run.limits._SPARE_NUMBERS", 0)
    ppl.Run(ppl.LM(GPT, lora_rank=2)).save("a")
    ppl.load("a")
    (network,) = json.loads(listing("a").read_text())
    for number in range(100):
        network["weights"][f"extra.{number}"] = next(iter(network["weights"].values()))
    listing("a").write_text(json.dumps([network]))
    config = next(Path("a").glob("*/network-0/config.json"))
    config.write_text(json.dumps(json.loads(config.read_text()) | {"n_layer": 30}))
    with pytest.raises(ppl.InputError, match="asks for far more"):
        ppl.load("a")


@pytest.mark.parametrize("self_contained", [False, True])
def test_a_push_keeps_the_name(cached, self_contained):
    model = ppl.LM(GPT, lora_rank=2)
    ppl.Run(model).save("a")
    for file in {*cached.parent.iterdir()} - {cached}:  # loading downloads the weights alone
        file.unlink()
    with mock.patch("ppl_models.run.run.upload", lambda folder, *_: shutil.copytree(folder, "b")):
        ppl.load("a").push_to_hub("someone/run", self_contained=self_contained)
    assert bool(copied("b")) == self_contained and loads_as("b", model)
    assert StoredRun("b").index["networks"] == [GPT]


@pytest.mark.hub
def test_distilgpt2_with_lora_takes_a_few_megabytes(tmp_path):
    model = ppl.LM("distilbert/distilgpt2", lora_rank=8)
    ppl.Run(model).save(tmp_path)
    assert sum(file.stat().st_size for file in tmp_path.rglob("*")) < 10**7
    assert loads_as(tmp_path, model)
