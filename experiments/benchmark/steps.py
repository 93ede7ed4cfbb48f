"""Timing training steps in the same way under `fit` and under transformers' Trainer."""

import random
import tempfile
from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from typing import Any

import transformers
from probes import first_texts, now, peak
from sides import MS, PADDING, SPEED

import ppl_models as ppl

WARM_UP = 2
MOST_TOKENS = 500
POOL = 32  # batches of documents, as many as `fit` sorts together


class Steps:
    """Each step gets the next of `groups`, whatever its loop would have chosen.

    collate: a group -> a batch;
    sizes: a batch -> its texts' tokens, its unpadded positions, and all of its positions.
    """

    def __init__(
        self,
        args: Namespace,
        groups: list[Any],
        collate: Callable[[Any], Any],
        sizes: Callable[[Any], Sequence[int]],
    ) -> None:
        self.args, self.groups, self._collate, self._sizes = args, groups, collate, sizes
        self.count = len(groups)
        self.ends: list[float] = []
        self.sizes: list[Sequence[int]] = []

    def collate(self, _: object = None) -> Any:
        batch = self._collate(self.groups[len(self.sizes) % self.count])  # a loader reads ahead
        self.sizes.append(self._sizes(batch))
        return batch

    def end(self) -> None:
        self.ends.append(now(self.args))

    def figures(self) -> dict[str, float]:
        tokens, real, every = map(sum, zip(*self.sizes[WARM_UP : self.count], strict=True))
        seconds = self.ends[self.count - 1] - self.ends[WARM_UP - 1]
        return {
            SPEED: tokens / seconds,
            MS: 1000 * seconds / (self.count - WARM_UP),
            PADDING: 100 * (1 - real / every),
            **peak(self.args.device),
        }

    def by_fit(self, model: Any, guide: Any, texts: Any, **settings: Any) -> dict[str, float]:
        def after(record: dict[str, Any]) -> None:
            if record["stage"] in ("decoder", "fine-tuning"):
                self.end()

        # Only after the first step, since checks and other stages collate too.
        model.collate = lambda group: self.collate() if self.ends else self._collate(group)
        self.sizes = [()]

        settings |= {
            n: getattr(self.args, n) for n in ("batch_size", "precision", "device", "seed")
        }
        settings |= {"steps": self.count, "valid_size": 0, "progress": False}
        ppl.fit(model, guide, texts, callbacks=[after], **settings)
        return self.figures()

    def by_trainer(self, model: Any) -> dict[str, float]:
        args, clock = self.args, transformers.TrainerCallback()
        clock.on_step_end = lambda *_, **__: self.end()
        with tempfile.TemporaryDirectory() as folder, redirect_stdout(None):
            options = transformers.TrainingArguments(
                folder,
                max_steps=self.count,
                per_device_train_batch_size=args.batch_size,
                bf16=args.precision == "bfloat16",
                use_cpu=args.device == "cpu",
                seed=args.seed,
                save_strategy="no",
                disable_tqdm=True,
            )
            rows = [{"input_ids": [0]}] * (args.batch_size * self.count)
            transformers.Trainer(model, options, self.collate, rows, callbacks=[clock]).train()
        return self.figures()


def text_groups(args: Namespace, tokenizer: Any, by_length: bool) -> list[list[str]]:
    """Each step's texts: at random, or of similar length as `fit` groups them.

    The last step of warm-up has the longest of all, since those set the peak memory.
    """
    size, texts = args.batch_size, first_texts(args, 2 * POOL * args.batch_size)
    lengths = dict(zip(texts, map(len, tokenizer(texts, verbose=False).input_ids), strict=True))
    texts = [text for text in lengths if lengths[text] <= MOST_TOKENS][: POOL * size]
    ordered = sorted(texts, key=lambda text: lengths[text] * by_length)
    every = [ordered[at : at + size] for at in range(0, len(ordered), size)]
    groups = random.Random(args.seed).choices(every, k=WARM_UP + args.steps)
    groups[WARM_UP - 1] = sorted(texts, key=lengths.__getitem__)[-size:]
    return groups
