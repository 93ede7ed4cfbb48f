"""One of everything that users can store, and the numbers that each must give for good.

For a new format, add an archive and keep the old ones:

    PYTHONPATH=tests python tests/formats/stored.py
"""

import json
import shutil
import tarfile
import tempfile
from contextlib import chdir
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pyro
import torch
from safetensors.torch import load_file, save_file

import helpers
import ppl_models as ppl
from ppl_models.cli.main import main
from ppl_models.guides import MeanField
from ppl_models.run.storage import FORMAT

HERE = Path(__file__).parent.resolve()
TEXTS = ["A dog finds the map. Her brother paints a boat.", "The cat carries some apples."]
OVER = "texts.jsonl --decoder decoder"
LATENTS = f"{OVER} --global-dim 3 --local-dim 2 --plan-dim 8 --encoder-width 8 --encoder-layers 1"
LAYER = "texts.jsonl --hidden 8 --components 2 --first-steps 1 --gmvae-steps 1"
RUNS = {
    "ht-hvae": f"ht-hvae {LATENTS} --title-field title --rate 3 --topic-steps 1",
    "ht-vae": f"ht-vae {LATENTS} --preset paper --guide structured",
    "flow": f"ht-hvae {LATENTS} --guide flow --clusters 2 --topic-steps 1",
    "low-rank": f"ht-hvae {LATENTS} --guide low-rank --encoder encoder --topic-steps 1",
    "lm": "lm corpus.h5 --decoder decoder --lora-rank 2",
    "optimus": f"optimus {OVER} --encoder encoder",
    "hvae": f"hvae {OVER} --lstm-width 8 --encoder-width 8",
    "arae": f"arae {OVER} --lstm-width 8",
    "gmvae": "gmvae vectors.npy --hidden 8 --components 2",
    "norbert": f"norbert {LAYER} --encoder bert",
    "seq2seq": f"seq2seq {LAYER} --lstm-width 8 --layer states",
}
OTHERS = ["linear-gaussian", "layer", "corpus.h5", "states.h5", "posterior.h5"]
_PERIOD = 61


def ramp(*shape):
    return torch.linspace(-1, 1, int(np.prod(shape))).view(shape)


def network():
    linear = torch.nn.Linear(8, 8, bias=False)
    linear.weight.data = torch.eye(8)
    return torch.nn.Sequential(linear)


def figures(name):
    """Of what is stored under `name`. None depends on a random stream."""
    if name == "corpus.h5":
        corpus, model = ppl.Corpus.read(name, part="test"), ppl.load("ht-hvae", device="cpu").model
        return {
            "documents": json.dumps([[d.row, d.text, d.title, d.fields] for d in corpus]),
            "skipped": json.dumps(ppl.Corpus.read(name).skipped),
            "tokens": json.dumps(model.collate(corpus).tokens.tolist()),
        }
    if name == "states.h5":
        return {"x": ppl.Vectors.read(name).rows().x.flatten().tolist()}
    if name == "posterior.h5":
        with h5py.File(name) as file:
            return {site: file[f"{site}/mean"][:].flatten().tolist() for site in ("z_t", "z")}
    if name == "layer":
        ppl.Layer.load(name).attach(within := network())
        return {"x": within(ramp(2, 8)).flatten().tolist()}
    run = ppl.load(name, device="cpu")
    return {"losses": [record["loss"] for record in run.history], **_of_run(run)}


@torch.no_grad()
def _of_run(run):
    model, kind = run.model, run.model.kind
    if kind in ("norbert", "seq2seq"):
        (filled,) = run.impute(["The cat [MASK] a boat."], top=3, output="mean")
        return {"shares": [share for _, share in filled.alternatives[0]]}
    if kind == "gmvae":
        batch = ppl.Vectors(ramp(2, 8)).rows()
    elif kind == "linear-gaussian":
        batch = model.collate([ramp(3, 2)])
    else:
        batch = model.collate(ppl.Corpus(TEXTS[:1], TEXTS[1:]))
    if kind == "arae":
        codes = [*model.critic(model.generator(ramp(1, 100)))[0], *model(batch)]
        return {"codes": [each.item() for each in codes]}
    drawn = {} if run.guide is None else pyro.poutine.trace(run.guide).get_trace(batch).nodes
    latents = {
        name: ramp(*site["value"].shape)
        for name, site in drawn.items()
        if name in ("z_t", "z", "z_1", "z_2", "w")
    }
    return {
        name: pyro.poutine.trace(pyro.condition(program, latents))
        .get_trace(batch)
        .log_prob_sum()
        .item()
        for name, program in (("log p", model), ("log q", run.guide))
        if program is not None
    }


def _store_everything():
    helpers.save_network("decoder", "gpt2", helpers.byte_tokenizer())
    helpers.save_encoder("encoder")
    helpers.save_masked_lm("bert")
    table = pd.DataFrame({"text": [*helpers.stories(12), ""], "title": "A tale", "id": range(13)})
    table.to_json("texts.jsonl", orient="records", lines=True)
    np.save("vectors.npy", x := helpers.blobs(40)[0])
    commands = [f"prepare {OVER} --title-field title --split 3,1 --out corpus.h5"]
    commands += [f"train {words} --steps 2 --device cpu --out {n}" for n, words in RUNS.items()]
    for words in [*commands, "encode ht-vae texts.jsonl --limit 2 --draws 1 --out posterior.h5"]:
        assert main(words.split()) == 0, words
    model = ppl.LinearGaussian(2)
    guide = MeanField(model, **helpers.SMALL_GUIDE)
    ppl.fit(model, guide, model.sample(8), steps=2, out="linear-gaussian", device="cpu")
    ppl.record_states(network(), "0", [x[:2]], "states.h5")
    ppl.add_layer(network(), "0", [x], steps=2, hidden=8, components=2, output="mean").save("layer")
    for folder in ("decoder", "encoder", "bert"):
        shutil.rmtree(folder)


def _make_compressible(file):
    """Each tensor's first few numbers, over and over. They are as good a test as any others."""
    period, tensors = 1 if file.stem == "training" else _PERIOD, load_file(file)
    for name, each in tensors.items():
        if each.dtype == torch.float32 and not name.endswith("mask"):
            repeated = each.flatten()[torch.arange(each.numel()) % period]
            tensors[name] = repeated.bfloat16().float().view_as(each)
    save_file(tensors, file)


def _anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        pyro.set_rng_seed(0)
        _store_everything()
        for file in Path().rglob("*.safetensors"):
            _make_compressible(file)
        with tarfile.open(HERE / f"format-{FORMAT}.tar.xz", "x:xz") as archive:
            archive.add(".", filter=_anonymous)
        lines = (f"{json.dumps(name)}: {json.dumps(figures(name))}" for name in [*RUNS, *OTHERS])
        (HERE / f"format-{FORMAT}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
