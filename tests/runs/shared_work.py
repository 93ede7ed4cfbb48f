"""What test_processes.py has two processes do, and does again in one."""

import contextlib
import io
import os
import shutil
import signal
import sys
from pathlib import Path
from unittest import mock

import torch

import ppl_models as ppl
from helpers import SMALL, SMALL_GUIDE, blobs, first_gradient, same_weights, snapshot, stories
from ppl_models import processes
from ppl_models.cli.main import main
from ppl_models.data.seen import trained_on
from ppl_models.guides import GMVAEGuide, MeanField
from ppl_models.run import encode

TEXTS, NEW = stories(41), stories(7, seed=9)
QUICK = {"progress": False, "device": "cpu", "precision": "float32"}


def pair(decoder, seed=0):
    torch.manual_seed(seed)
    model = ppl.HTHVAE(decoder, **SMALL)
    return model, MeanField(model, **SMALL_GUIDE)


def gradients(decoder, bert):
    """With no noise, so the batch need not be cut alike. The second leaves a process idle."""
    torch.manual_seed(0)
    masked = ppl.NoRBERT(bert, layer="none", dropout=0)
    return {
        "lm": first_gradient(ppl.LM(decoder), None, TEXTS[:7], batch_size=7),
        "one document": first_gradient(ppl.LM(decoder), None, TEXTS, batch_size=1),
        "in parts": first_gradient(
            ppl.LM(decoder), None, TEXTS[:7], batch_size=7, micro_batch_size=2
        ),
        "bert": first_gradient(masked, None, TEXTS, first_steps=0),
    }


def latent_gradients(decoder, halved):
    """A part has the same noise in any process."""
    model, guide = pair(decoder)
    torch.manual_seed(0)
    gmvae = ppl.GMVAE(8, components=2, hidden=8)
    return {
        "ht-hvae": first_gradient(
            model, guide, TEXTS[:7], batch_size=7, topic_steps=0, micro_batch_size=halved and 4
        ),
        "gmvae": first_gradient(
            gmvae, GMVAEGuide(gmvae), blobs(256)[0], micro_batch_size=halved and 128
        ),
    }


@mock.patch.object(encode, "_BLOCK", 3)
@mock.patch.object(processes, "_ROUND", 2)
def scores(decoder, bert, out):
    run = ppl.Run(*pair(decoder))
    run.encode(NEW, out, progress=False)
    torch.manual_seed(0)
    filler = ppl.Run(ppl.NoRBERT(bert, layer="none"))
    return {
        "text": run.evaluate(NEW, particles=2, estimator="is").per_document,
        "one": run.evaluate(NEW[:1], particles=2).per_document,
        "holes": filler.evaluate(stories(150), masking="medium").per_document,
    }


def training(decoder, folder):
    """Each process builds other weights, and the second alone gets signals."""

    def interrupt(record):
        if (record["stage"], record["step"], processes.rank()) == ("decoder", 2, 1):
            signal.raise_signal(signal.SIGTERM)
            signal.raise_signal(signal.SIGTERM)

    settings = {"steps": 11, "topic_steps": 2, "batch_size": 4, "rate": 5, **QUICK}
    seed, found = processes.rank(), {}
    for name, more in {
        "whole": {"out": folder / "whole"},
        "stopped": {"out": folder / "cut", "callbacks": [interrupt]},
        "resumed": {"out": folder / "cut", "resume": True},
        "timed": {"steps": None, "minutes": 0.01, "out": None if seed else folder / "timed"},
    }.items():
        run = ppl.fit(*pair(decoder, seed), TEXTS, valid=NEW, **settings | more)
        history = [{**record, "seconds": 0} for record in run.history]
        found[name] = snapshot(run.model), history, trained_on(run.model)
    return found


SHARDED = {"steps": 4, "batch_size": 3, "valid_every": 2, "learning_rate": 3e-3}


def sharded(decoder, lora_rank=None, **settings):
    """With parts of one document, whose noise does not depend on the process."""
    torch.manual_seed(0)
    model, kinds = ppl.HTHVAE(decoder, lora_rank=lora_rank, **SMALL), set()

    def look(record):
        kinds.add(type(next(model.decoder.lm.layer_lists()[0].parameters())).__name__)

    settings = SHARDED | QUICK | {"micro_batch_size": 1, "topic_steps": 0} | settings
    settings["callbacks"] = [look, *settings.get("callbacks", ())]
    run = ppl.fit(model, MeanField(model, **SMALL_GUIDE), TEXTS, valid=NEW[:3], **settings)
    return snapshot(model), [record["loss"] for record in run.history], kinds


def launched_with(fsdp):
    return mock.patch.dict(os.environ, {"ACCELERATE_USE_FSDP": str(fsdp), "FSDP_VERSION": "2"})


def killed_at_the_end(decoder, folder):
    """Two trainings are left as a kill would leave them. The second really is killed."""

    def copy(record):
        if (record["step"], processes.rank()) == (3, 0):
            shutil.copytree(folder / "to copy", folder / "killed False")

    def kill(record):
        if record["step"] == 3:
            processes.summed([0])
            os.kill(os.getpid(), signal.SIGKILL)

    sharded(decoder, out=folder / "to copy", save_every=2, callbacks=[copy])
    with launched_with(fsdp=True):
        sharded(decoder, out=folder / "killed True", save_every=2, callbacks=[kill])


def stopped_by_the_first(decoder):
    """Whether the decoder's layers keep their training when one process's callback raises."""
    layers = (model := ppl.LM(decoder)).decoder.lm.layer_lists()[0]
    before, stop = snapshot(layers), [lambda record: 1 / processes.rank()]
    with contextlib.suppress(ZeroDivisionError, ppl.InputError):
        ppl.fit(model, None, TEXTS, steps=3, valid_size=0, callbacks=stop, **QUICK)
    return not same_weights(before, snapshot(layers))


def resumed(decoder, folder):
    found = {}
    for fsdp in (False, True):
        with launched_with(fsdp):
            found[fsdp] = sharded(decoder, out=folder / f"killed {fsdp}", resume=True)
    with launched_with(fsdp=True):
        found["lora"] = sharded(decoder, lora_rank=2, gradient_checkpointing=True)
        found["two stages"] = sharded(
            decoder, topic_steps=2, steps=1, precision="bfloat16", lora_rank=2
        )
        found["stopped by the first"] = stopped_by_the_first(decoder)
        try:
            ppl.fit(gmvae := ppl.GMVAE(8), GMVAEGuide(gmvae), blobs(9)[0], **QUICK)
        except ppl.InputError as error:
            found["no decoder"] = str(error)
    return found


def mistakes(decoder, folder):
    found, own, run = {}, TEXTS[:40][processes.own_share()], ppl.Run(*pair(decoder))
    for name, act in {
        "taken": lambda: ppl.fit(ppl.LM(decoder), None, TEXTS, out=folder / "whole", **QUICK),
        "own data": lambda: ppl.fit(ppl.LM(decoder), None, own, steps=1, **QUICK),
        "own data to score": lambda: run.evaluate(own),
        "own data to encode": lambda: run.encode(own, folder / "mixed.h5"),
    }.items():
        try:
            act()
        except ppl.InputError as error:
            found[name] = str(error)
    return found


def commands(decoder, folder):
    data, run, found = folder / "texts.txt", folder / "lm", []
    for words in (
        f"train lm {data} --decoder {decoder} --steps 2 --out {run}",
        f"evaluate {run} {data} --out {folder / 'scores.csv'}",
        f"generate {run}",
    ):
        with contextlib.redirect_stdout(io.StringIO()) as out:
            found.append((main([*words.split(), "--json", "--device", "cpu"]), out.getvalue()))
    return found


if __name__ == "__main__":
    decoder, bert, folder = *sys.argv[1:3], Path(sys.argv[3])
    if "kill" in sys.argv:
        killed_at_the_end(decoder, folder)
    results = {
        "resumed": resumed(decoder, folder),
        "gradients": gradients(decoder, bert) | latent_gradients(decoder, None),
        "scores": scores(decoder, bert, folder / "two.h5"),
        "training": training(decoder, folder),
        "mistakes": mistakes(decoder, folder),
        "commands": commands(decoder, folder),
    }
    torch.save(results, folder / f"{processes.rank()}.pt")
