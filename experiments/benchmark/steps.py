"""Timing training steps in the same way under `fit` and under transformers' Trainer."""

import tempfile
from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from typing import Any

import transformers
from probes import first_texts, now, peak
from targets import MS, PADDING, SPEED

import ppl_models as ppl

WARM_UP = 2
POOL = 32  # batches of documents, as many as `fit` sorts together


class Steps:
    """The second step of warm-up is on `longest`, since such documents set the peak memory.

    collate: documents -> a batch;
    sizes: a batch -> its texts' tokens, its unpadded positions, and all of its positions.
    """

    def __init__(
        self,
        args: Namespace,
        collate: Callable[[Any], Any],
        sizes: Callable[[Any], Sequence[int]],
        longest: Any,
    ) -> None:
        self.args, self._collate, self._sizes, self.longest = args, collate, sizes, longest
        self.count = WARM_UP + args.steps
        self.ends: list[float] = []
        self.sizes: list[Sequence[int]] = []

    def collate(self, group: Any) -> Any:
        batch = self._collate(self.longest if len(self.sizes) == 1 else group)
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
                if not self.ends:  # not earlier, since checks and other stages collate too
                    model.collate, self.sizes = self.collate, [()]
                self.end()

        settings |= {
            n: getattr(self.args, n) for n in ("batch_size", "precision", "device", "seed")
        }
        settings |= {"steps": self.count, "valid_size": 0, "progress": False}
        ppl.fit(model, guide, texts, callbacks=[after], **settings)
        return self.figures()

    def by_trainer(self, model: Any, rows: list[Any], **settings: Any) -> dict[str, float]:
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
                **settings,
            )
            transformers.Trainer(model, options, self.collate, rows, callbacks=[clock]).train()
        return self.figures()


def training_texts(args: Namespace, tokenizer: Any, most: int) -> tuple[list[str], list[str]]:
    """The first that have up to `most` tokens, and a batch of the longest of them."""
    texts = first_texts(args, 2 * POOL * args.batch_size)
    lengths = dict(zip(texts, map(len, tokenizer(texts, verbose=False).input_ids), strict=True))
    texts = [text for text in texts if lengths[text] <= most][: POOL * args.batch_size]
    return texts, sorted(texts, key=lengths.__getitem__)[-args.batch_size :]
