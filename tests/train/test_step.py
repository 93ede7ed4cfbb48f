"""What a step asks of its device. On a GPU, each operation that needs a value would wait."""

from pathlib import Path
from traceback import extract_stack

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import ppl_models as ppl
from helpers import SMALL_GUIDE, stories
from ppl_models.guides import DocumentGuide, Flow, LowRank, MeanField, Structured
from ppl_models.train.svi import SVIStage

NEED_VALUES = ("_local_scalar_dense", "nonzero", "masked_select", "masked_scatter", "equal")


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.count, self.waits = 0, set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        by_mask = name.rstrip("_") in ("index", "index_put") and any(
            each is not None and each.dtype == torch.bool for each in args[1]
        )
        if by_mask or name in NEED_VALUES:
            callers = (
                frame
                for frame in extract_stack()[-2::-1]
                if "torch" not in Path(frame.filename).parts
            )
            self.waits.add(next(callers).name)
        self.count += 1
        return operation(*args, **kwargs or {})


def second_steps(monkeypatch, model, guide, texts, **settings):
    """The operations of each stage's loss and gradient, once the first step has checked them."""
    found, sums = {}, SVIStage._sums

    def watched(stage, *arguments):
        with Operations() as found[stage.name]:
            return sums(stage, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(SVIStage, "_sums", watched)
        settings |= {"steps": 2, "valid_size": 0, "device": "cpu", "progress": False}
        ppl.fit(model, guide, texts, **settings)
    return found.values()


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["lm", "optimus", "paper", "titled", MeanField, Structured, LowRank, Flow]
)
def test_nothing_of_ours_waits_before_the_loss(monkeypatch, make_pair, decoder, kind):
    if kind == "lm":
        model, guide = make_pair(ppl.LM)
    elif kind == "optimus":
        model = ppl.Optimus(decoder)
        guide = DocumentGuide(model, encoder="cnn")
    elif isinstance(kind, str):
        model, guide = make_pair(
            **{"preset": "paper"} if kind == "paper" else {"conditional": True}
        )
    else:
        model, _ = make_pair()
        guide = kind(model, **SMALL_GUIDE)
    texts = ppl.Corpus(stories(8), ["A title"] * 8 if kind == "titled" else None)
    for step in second_steps(monkeypatch, model, guide, texts):
        assert step.count > 100
        assert step.waits <= {"find_packed_sequence_indices"}  # in transformers, before layer 1


def test_a_step_takes_as_many_operations_for_any_number_of_documents(monkeypatch, make_pair):
    texts = [f"A dog finds {n}. The cat." for n in range(24)]
    few, many = (
        [step.count for step in second_steps(monkeypatch, *make_pair(), texts[:n], batch_size=n)]
        for n in (3, 24)
    )
    assert few == many
