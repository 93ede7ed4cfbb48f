import json
import os
import shutil
import subprocess
import sys

import pytest
from pyro.distributions import Normal
from torch import nn

import ppl_models as ppl
from helpers import SMALL, SMALL_GUIDE, same_weights, snapshot, stories
from ppl_models.guides import MeanField

TEXTS = stories(12)
pytestmark = pytest.mark.filterwarnings("ignore:.*had not ended")

ELSEWHERE = """
import json, sys, torch, ppl_models as ppl
torch.set_num_threads(1)
run = ppl.load(sys.argv[1], device="cpu")
scores = run.evaluate(ppl.Corpus(sys.argv[2:], sys.argv[2:]), particles=3, estimator="is").to_dict()
print(json.dumps([scores, run.generate(2, title="A dog", seed=1, max_length=9)]))
"""


@pytest.mark.slow
def test_a_moved_run_gives_the_same_numbers_in_a_fresh_process(tmp_path, decoder, encoder):
    sources = [
        shutil.copytree(folder, tmp_path / "sources" / name)
        for name, folder in (("d", decoder), ("e", encoder))
    ]
    model = ppl.HTHVAE(sources[0], conditional=True, **SMALL)
    guide = MeanField(model, encoder=sources[1], **SMALL_GUIDE)
    run = ppl.fit(
        model, guide, ppl.Corpus(TEXTS[3:], TEXTS[3:]), steps=3, out=tmp_path / "a", device="cpu"
    )
    shutil.rmtree(tmp_path / "sources")
    moved = (tmp_path / "a").rename(tmp_path / "b")
    words = [sys.executable, "-c", ELSEWHERE, moved, *TEXTS[:3]]
    scores, texts = json.loads(
        subprocess.check_output(words, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    )
    assert scores == pytest.approx(
        run.evaluate(ppl.Corpus(TEXTS[:3], TEXTS[:3]), particles=3, estimator="is").to_dict()
    )
    assert texts == run.generate(2, title="A dog", seed=1, max_length=9)
    suffixes = {path.suffix for path in moved.rglob("*") if path.is_file()}
    assert suffixes - {""} == {".json", ".jsonl", ".safetensors"}


@pytest.mark.parametrize("model_class", [ppl.HTHVAE, ppl.HTVAE, ppl.LM])
def test_a_loaded_run_saves_again_whole(make_pair, tmp_path, model_class):
    model, guide = make_pair(model_class, shaken=True)
    ppl.Run(model, guide).save(tmp_path / "a")
    ppl.load(tmp_path / "a").save(tmp_path / "b")
    loaded = ppl.load(tmp_path / "b", device="cpu")
    assert (type(loaded.model), type(loaded.guide)) == (model_class, type(guide))
    assert same_weights(snapshot(loaded.model), snapshot(model))
    assert loaded.model.decoder.lm.head.weight is loaded.model.decoder.lm.embedding.weight
    assert loaded.model.decoder.tokenizer.fingerprint == model.decoder.tokenizer.fingerprint


class OwnGuide(MeanField):
    pass


class OwnTransition(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2, 2)

    def forward(self, previous, z_t):
        return Normal(self.linear(previous), 1.0).to_event(1)


def test_a_custom_guide_is_supplied_again_and_is_not_needed_to_generate(make_pair, tmp_path):
    model, _ = make_pair()
    run = ppl.Run(model, OwnGuide(model, **SMALL_GUIDE))
    run.save(tmp_path)
    bare = ppl.load(tmp_path, device="cpu")
    assert bare.generate(1, seed=0, max_length=9) == run.generate(1, seed=0, max_length=9)
    with pytest.raises(ppl.InputError, match="--guide"):
        bare.evaluate(TEXTS)
    with pytest.raises(ppl.InputError, match="saving would lose"):
        bare.save(tmp_path, overwrite=True)
    for guide in (OwnGuide, OwnGuide(model, **SMALL_GUIDE)):
        loaded = ppl.load(tmp_path, guide=guide, device="cpu")
        assert loaded.evaluate(TEXTS[:2]) == run.evaluate(TEXTS[:2])
    with pytest.raises(ppl.InputError, match="do not fit: guide"):
        ppl.load(tmp_path, guide=OwnGuide(model))


def test_a_custom_model_is_supplied_again(make_pair, tmp_path):
    run = ppl.fit(*make_pair(transition=OwnTransition()), TEXTS[2:], steps=2, out=tmp_path)
    with pytest.raises(ppl.InputError, match="model=model"):
        ppl.load(tmp_path)
    loaded = ppl.load(tmp_path, model=make_pair(transition=OwnTransition())[0])
    assert loaded.evaluate(TEXTS[:2]) == run.evaluate(TEXTS[:2])


def test_a_prior_that_was_swapped_later_is_not_lost_silently(make_pair, tmp_path):
    class Wide(nn.Module):  # with no weights, so that only its type shows it
        def forward(self, batch):
            return Normal(0.0, 3.0).expand([3]).to_event(1)

    model, guide = make_pair()
    model.global_prior = Wide()
    ppl.Run(model, guide).save(tmp_path)
    for given in (None, make_pair()[0]):
        with pytest.raises(ppl.InputError, match="custom"):
            ppl.load(tmp_path, model=given)


def test_a_supplied_model_must_be_as_conditional_as_the_saved_one(make_pair, tmp_path):
    ppl.Run(*make_pair(ppl.LM, conditional=True)).save(tmp_path)
    with pytest.raises(ppl.InputError, match="conditional = True"):
        ppl.load(tmp_path, model=make_pair(ppl.LM)[0])


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def test_loading_runs_no_code_that_the_folder_names(make_pair, tmp_path):
    ppl.Run(*make_pair()).save(tmp_path)
    (network,) = tmp_path.glob("snapshot-*/network-0")
    (network / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\nclass Own: ...")
    classes = dict.fromkeys(["AutoConfig", "AutoModelForCausalLM"], "own.Own")
    edit(network / "config.json", lambda c: c.update(auto_map=classes, attn_implementation="own"))
    assert ppl.load(tmp_path).model.decoder.lm.network.config._attn_implementation == "sdpa"
    edit(tmp_path / "run.json", lambda index: index["guide"].update(name=f"{network}/own.py:Own"))
    with pytest.raises(ppl.InputError, match="no guide"):
        ppl.load(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("run.json", "{", "is damaged"),
        ("run.json", '{"format": 99}', "newer ppl-models"),
        ("weights.safetensors", "half", "is damaged"),
        ("history.json", "", "is damaged"),
        ("config.json", "{", "is damaged"),
        ("tokenizer.json", "{}", "is damaged"),
    ],
)
def test_a_damaged_run_gets_one_message(make_pair, tmp_path, name, content, message):
    ppl.Run(*make_pair()).save(tmp_path)
    next(tmp_path.rglob(name)).write_text(content)
    with pytest.raises(ppl.InputError, match=message):
        ppl.load(tmp_path)
