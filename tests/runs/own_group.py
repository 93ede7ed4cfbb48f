"""A script that starts its process group itself, for test_processes.py."""

import sys
import weakref
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from runs.shared_work import NEW, QUICK, TEXTS, launched_with, pair
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultReduceScatter

import ppl_models as ppl
from ppl_models import processes


def scores(decoder):
    return ppl.Run(*pair(decoder)).evaluate(NEW, particles=2, estimator="is").per_document


def without_a_cpu_backend(decoder, folder):
    found = {"scores": scores(decoder), "sum": processes.summed([dist.get_rank() + 1])}
    ppl.Run(*pair(decoder)).encode(NEW, folder / "codes.h5", progress=False)
    processes.copy_from_first([copied := torch.full([2], 7 + dist.get_rank())])
    try:
        ppl.fit(ppl.LM(decoder), None, TEXTS, steps=1, **QUICK)
    except ppl.InputError as error:
        found["training"] = str(error)
    return found | {"copied": copied.tolist()}


def whole_gradients_held(decoder):
    """At each exchange under FSDP, how many layers' whole gradients are in memory."""
    exchange, sent, held = DefaultReduceScatter.__call__, [], []

    def counted(self, output_tensor, input_tensor, **options):
        sent.append(weakref.ref(input_tensor))
        held.append(sum(each() is not None for each in sent))
        return exchange(self, output_tensor, input_tensor.clone(), **options)

    with launched_with(fsdp=True), mock.patch.object(DefaultReduceScatter, "__call__", counted):
        ppl.fit(ppl.LM(decoder), None, TEXTS, steps=2, valid=NEW, valid_every=1, **QUICK)
    return held


def start(backend, store):
    rank, size = processes.rank(), processes.count()
    dist.init_process_group(backend, store.as_uri(), rank=rank, world_size=size)


if __name__ == "__main__":
    decoder, folder = sys.argv[1], Path(sys.argv[2])
    start("cuda:gloo", folder / "first")  # like NCCL, it takes no tensor on the CPU
    results = without_a_cpu_backend(decoder, folder)
    dist.destroy_process_group()
    start("gloo", folder / "second")
    results["held"] = whole_gradients_held(decoder)
    torch.save(results, folder / f"{dist.get_rank()}.pt")
    dist.destroy_process_group()
