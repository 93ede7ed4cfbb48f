"""A run's files may come from anyone. A wrong one gets a clear error, and costs little."""

import json
import re
import shutil
import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch import nn
from torch.profiler import ProfilerActivity, profile

import ppl_models as ppl
from helpers import SMALL, SMALL_GUIDE, blobs, byte_tokenizer, save_network, stories
from ppl_models.guides import DocumentGuide, Flow, GMVAEGuide, MeanField
from ppl_models.run.limits import SizeLimit, TooLarge

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ABSENT = object()


def edit(file, place, value):
    content = part = json.loads(file.read_text(encoding="utf-8"))
    *parents, name = place.split(".")
    for parent in parents:
        part = part[parent]
    if value is ABSENT:
        del part[name]
    else:
        part[name] = value
    file.write_text(json.dumps(content), encoding="utf-8")


@pytest.fixture(scope="module")
def saved(tmp_path_factory, decoder, bert):
    folder, layer = tmp_path_factory.mktemp("saved"), {"hidden": 8, "components": 2}
    pairs = {
        "ht-hvae": (
            model := ppl.HTHVAE(decoder, **SMALL),
            Flow(model, encoder="scratch", **SMALL_GUIDE),
        ),
        "hvae": (model := ppl.HVAE(decoder, lstm_width=8), DocumentGuide(model, **SMALL_GUIDE)),
        "gmvae": (model := ppl.GMVAE(8, **layer), GMVAEGuide(model)),
        "toy": (model := ppl.LinearGaussian(), MeanField(model)),
        "seq2seq": (ppl.Seq2Seq(stories(9), lstm_width=8, **layer), None),
        "norbert": (ppl.NoRBERT(bert, **layer), None),
    }
    for name, pair in pairs.items():
        ppl.Run(*pair).save(folder / name)
    ppl.fit(*pairs["gmvae"], blobs(40)[0], steps=2, out=folder / "checkpoint", progress=False)
    return folder


@pytest.fixture
def copy_of(saved, tmp_path):
    return lambda name: shutil.copytree(saved / name, tmp_path / name)


def refusal(folder, **given):
    """The error of loading it, after a check by torch's profiler that little was allocated."""
    with (
        profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled,
        pytest.raises(ppl.InputError) as caught,
    ):
        ppl.load(folder, device="cpu", **given)
    sizes = [each.self_cpu_memory_usage for each in profiled.events()]
    assert sum(size for size in sizes if size > 0) < 300e6
    assert len(sizes) < 50_000  # operations
    assert str(folder) in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("name", "place", "size"),
    [
        ("ht-hvae", "model.options.plan_dim", 20_000),
        ("ht-hvae", "model.options.global_dim", 20_000),
        ("ht-hvae", "model.options.lora_rank", 10**7),
        ("ht-hvae", "guide.options.encoder_layers", 10**6),
        ("ht-hvae", "guide.options.encoder_width", 10**5),
        ("ht-hvae", "guide.options.flows", 10**6),
        ("hvae", "model.options.lstm_width", 20_000),
        ("gmvae", "model.options.depth", 10**10),
        ("gmvae", "model.options.z_dim", 20_000),
        ("toy", "model.options.dim", 20_000),
        ("seq2seq", "model.options.lstm_layers", 10**6),
        ("norbert", "model.options.z_dim", 20_000),
    ],
)
def test_a_huge_size_is_refused_before_it_is_built(copy_of, name, place, size):
    edit((folder := copy_of(name)) / "run.json", place, size)
    message = refusal(folder)
    is_named = f"{place.rpartition('.')[2]} = {size:,}" in message
    assert is_named or re.search(r"do not fit: \S+ is .* in the run, and \[.*\d{5}", message)


@pytest.mark.parametrize(
    ("file", "place", "size", "message"),
    [
        ("config.json", "n_layer", 10**6, "asks for far more"),
        ("config.json", "vocab_size", 10**8, r"shape [100000000, 32]"),
        pytest.param("config.json", "num_labels", 10**7, "other parts", marks=pytest.mark.slow),
        ("tokenizer.json", "model.vocab.more", 10**8, "the id 100,000,000"),
    ],
)
def test_so_is_one_of_a_pretrained_network(copy_of, file, place, size, message):
    edit(next((folder := copy_of("ht-hvae")).rglob(file)), place, size)
    assert message in refusal(folder)


class Table(nn.Module):
    def __init__(self, rows=3):
        super().__init__()
        self.options, self.table = {"rows": rows}, nn.Parameter(torch.ones(1, 100).repeat(rows, 1))

    def collate(self, documents):
        return documents


def test_so_is_one_of_a_users_class(tmp_path):
    ppl.Run(Table()).save(tmp_path)
    assert ppl.load(tmp_path, model=Table).model.table.shape == (3, 100)
    edit(tmp_path / "run.json", "model.options.rows", 10**7)
    assert "rows = 10,000,000" in refusal(tmp_path, model=Table)


def test_a_size_that_is_a_little_wrong_names_the_weight(copy_of):
    edit((folder := copy_of("gmvae")) / "run.json", "model.options.hidden", 9)
    assert "last.weight is [8, 8] in the run, and [8, 9] here" in refusal(folder)


def test_a_runs_options_cannot_name_another_network(copy_of, llama):
    edit((folder := copy_of("ht-hvae")) / "run.json", "model.options.decoder", llama)
    assert "not among its networks" in refusal(folder)


def test_a_network_with_large_buffers_that_are_not_stored_loads(tmp_path):
    sizes = {"attention_types": [[["global", "local"], 1]], "max_position_embeddings": 2048}
    model = ppl.LM(save_network(tmp_path / "neo", "gpt_neo", byte_tokenizer(), **sizes))
    ppl.Run(model).save(tmp_path / "run")
    assert ppl.load(tmp_path / "run").model.decoder.lm.context == 2048


def test_the_limit_counts_only_living_tensors_of_its_own_thread():
    made = []
    other = threading.Thread(target=lambda: made.extend(torch.zeros(1) for _ in range(1000)))
    with SizeLimit([[2, 2]]):
        other.start(), other.join()
        assert sum(float(torch.ones(2).sum()) for _ in range(1000)) == 2000
        with pytest.raises(TooLarge):
            made.extend(torch.zeros(1) for _ in range(1000))
    assert 1000 < len(made) < 1200


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        ("guide", {}, "run.json lacks guide.name"),
        ("guide", ABSENT, "run.json lacks guide"),
        ("guide.options", [], r"guide.options cannot be \[\]"),
        ("model.custom", "no", "model.custom cannot be 'no'"),
        ("model.options.depth", "deep", "run.json describes. depth cannot be 'deep'"),
        ("format", "2", "format cannot be '2'"),
        ("format", 0, "format cannot be 0"),
        ("networks", None, "networks cannot be None"),
        ("snapshot", "../other", "snapshot cannot be"),
        ("state", ABSENT, "run.json lacks state"),
        ("state.step", -1, "state.step cannot be -1"),
        ("state.seconds", float("nan"), "state.seconds cannot be nan"),
        ("settings.decisions", None, "needs the object settings.decisions"),
        ("state.given", {}, "state.given has no score"),
        ("settings.data", {}, "settings.data.identity"),
    ],
)
def test_a_wrong_entry_is_named(copy_of, command, place, value, message):
    edit((folder := copy_of("checkpoint")) / "run.json", place, value)
    with pytest.raises(ppl.InputError, match=message):
        ppl.load(folder)
    assert str(folder) in command("evaluate", folder, "vectors.npy", fails=True)


def places_in(content, prefix=""):
    for name, value in content.items():
        yield prefix + name
        if isinstance(value, dict):
            yield from places_in(value, f"{prefix}{name}.")


def resume(folder):
    model, x = ppl.GMVAE(8, hidden=8, components=2), blobs(40)[0]
    return ppl.fit(model, GMVAEGuide(model), x, steps=3, out=folder, resume=True, progress=False)


@pytest.mark.slow
@given(data=st.data())
def test_any_edit_gives_a_run_or_an_input_error(saved, tmp_path_factory, data):
    folder = shutil.copytree(saved / "checkpoint", tmp_path_factory.mktemp("edited") / "run")
    places = list(places_in(json.loads((folder / "run.json").read_bytes())))
    values = [ABSENT, None, {}, [], "", -1, 10**30, 0.5, float("nan"), True, {"a": [1]}]
    edit(
        folder / "run.json", data.draw(st.sampled_from(places)), data.draw(st.sampled_from(values))
    )
    for use in (ppl.load, resume):
        try:
            assert use(folder).model.dim == 8
        except ppl.InputError as error:
            assert len(str(error)) > 20


def test_an_optimisers_state_of_another_size_is_refused(copy_of):
    state = load_file(file := next((folder := copy_of("checkpoint")).rglob("training.safetensors")))
    small = {name: torch.zeros(1) for name in state if name.endswith("weight.exp_avg")}
    save_file({name: each.clone() for name, each in (state | small).items()}, file)
    with pytest.raises(ppl.InputError, match="saved state does not fit"):
        resume(folder)


def test_a_scripts_own_settings_and_history_load(tmp_path):
    own = {"settings": {"data": "mine.csv", "reading": 3}, "history": [{"epoch": 1}]}
    ppl.Run(ppl.LinearGaussian(), **own).save(tmp_path)
    (index := tmp_path / "run.json").write_bytes(b"\xef\xbb\xbf" + index.read_bytes())  # Notepad's
    run = ppl.load(tmp_path)
    assert {"settings": run.settings, "history": run.history} == own
