"""Train and measure each row once, and keep its result as JSON."""

import json
import os
import platform
import re
import sys
import time
import warnings
import zlib
from argparse import Namespace
from collections.abc import Callable
from functools import cache, cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import measures
import torch
from plan import PRESETS, RESCORED, ROWS, SEARCHED, Rescoring, Row

import ppl_models as ppl
from ppl_models.data.config import LengthConfig
from ppl_models.data.files import OutputFile
from ppl_models.data.lengths import report_skipped
from ppl_models.guides import DocumentGuide, MeanField
from ppl_models.hardware import pick_device, pick_precision
from ppl_models.text.checkpoints import context_length
from ppl_models.text.pretrained import load_description
from ppl_models.text.tokenizer import Tokenizer

DATASET = "dataset"


class Rows:
    """A row's result is all that the tables need of it, so its run can be deleted."""

    def __init__(self, args: Namespace) -> None:
        self.args, self.out = args, args.out / args.preset
        self.preset = PRESETS[args.preset]
        self.preset = self.preset._replace(decoder=args.decoder or self.preset.decoder)
        self.parts = cache(self._parts)

    def result(self, name: str) -> dict[str, Any]:
        if name == DATASET:
            return self._once(name, {}, self._describe_data)
        trained, mixed, refine = RESCORED.get(name, Rescoring(name))
        row = ROWS[trained]
        settings = self._settings(row, None if row.rate_of is None else self.best_rate(row.rate_of))

        def measure() -> dict[str, Any]:
            parts, preset = self.parts(row.titled), self.preset
            run = self._trained(trained, settings)
            if mixed:
                return {"likelihood": measures.mixed(run, parts, preset, refine)}
            if refine:
                return {"likelihood": measures.likelihood(run, parts[2], preset, refine)}
            wanted = {
                "likelihood": row.model is not ppl.ARAE,
                "writing": row.writes,
                "interpolation": row.writes and row.model is not ppl.LM,
                "titles": row.titled,
            }
            chosen = (name for name, is_wanted in wanted.items() if is_wanted)
            return {name: getattr(measures, name)(run, parts[2], preset) for name in chosen}

        return self._once(name, settings | ({"refine": refine} if refine else {}), measure)

    def search(self, name: str) -> dict[float, float]:
        """The validation loss, in nats a token, at each learning rate."""

        def loss(rate: float) -> float:
            settings = self._settings(ROWS[name], rate)

            def measure() -> dict[str, float]:
                history = self._trained(name, settings).history
                return {"loss": [each["loss"] for each in history if each.get("best")][-1]}

            return self._once(f"search {name} {rate:g}", settings, measure)["loss"]

        return {rate: loss(rate) for rate in self.preset.rates}

    def best_rate(self, name: str) -> float:
        assert name in SEARCHED
        losses = self.search(name)
        return min(losses, key=losses.get)

    def file(self, name: str) -> Path:
        return self.out / "results" / f"{_slug(name)}.json"

    def _once(self, name: str, training: dict[str, Any], measure: Callable[[], Any]) -> Any:
        file = self.file(name)
        settings = {"preset": self.preset._asdict(), "training": training, **self._inputs}
        settings = json.loads(json.dumps(settings))
        if not file.exists():
            print(f"Computing {name}", file=sys.stderr)
            began = time.monotonic()
            found = {"settings": settings, **measure(), **self._machine()}
            found["minutes"] = round((time.monotonic() - began) / 60, 1)
            OutputFile(file, overwrite=False).write_text(json.dumps(found) + "\n")
        if (found := json.loads(file.read_text(encoding="utf-8")))["settings"] != settings:
            sys.exit(f"{file} is of other data or settings. Delete it, or choose another --out.")
        return found

    def _settings(self, row: Row, rate: float | None) -> dict[str, Any]:
        settings = {**self.preset.budget, "seed": row.seed, "valid_size": self.preset.validated}
        settings |= {} if rate is None else {"learning_rate": rate}
        settings |= {} if row.kl is None else {"rate": row.kl}
        settings |= {"topic_steps": 0} if row.options.get("preset") == "paper" else {}
        return settings | ({"topic_steps": self.preset.encoder_steps} if row.encoder else {})

    def _trained(self, name: str, settings: dict[str, Any]) -> ppl.Run:
        row = ROWS[name]
        # With any other settings it is another run, and not one to resume.
        about = json.dumps([settings, self.preset.decoder, self._inputs])
        folder = self.out / "runs" / _slug(f"{name} {zlib.crc32(about.encode()):08x}")
        torch.manual_seed(row.seed)
        titled = {"conditional": True} if row.titled else {}
        model, guide = row.model(self.preset.decoder, **row.options, **titled), None
        if row.model is ppl.Optimus:
            guide = DocumentGuide(model, encoder=self.args.encoder)
        elif row.model is ppl.HVAE:
            guide = DocumentGuide(model)
        elif isinstance(model, ppl.HTHVAE):
            own = {"encoder": row.encoder, "encoder_width": 128} if row.encoder else {}
            guide = MeanField(model, **own)
        train, valid, _ = self.parts(row.titled)
        where = {"out": folder, "resume": folder.exists(), "device": self.args.device}
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Training was stopped")  # by Ctrl-C
            warnings.filterwarnings("ignore", "The run has used its budget")
            return ppl.fit(model, guide, train, valid=valid, **where, **settings)

    def _parts(self, titled: bool) -> list[ppl.Corpus]:
        """Training, validation and test."""
        args = self.args
        reading = {
            "text_field": args.text_field,
            "title_field": args.title_field if titled else None,
        }
        lengths = LengthConfig.parse({"min_tokens": args.min_tokens, "max_tokens": args.max_tokens})
        parts = []
        for path in args.data:
            read = ppl.Corpus.read(path, **reading)
            parts.append(self._tokenizer.filter_by_length(read, titles=titled, lengths=lengths))
            report_skipped(parts[-1])
        return parts if len(parts) == 3 else [*parts[0].split(86, 1, 13)]

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        config, backend = load_description(self.preset.decoder)
        return Tokenizer(backend, context_length(config))

    @cached_property
    def _inputs(self) -> dict[str, Any]:
        data = [part.fingerprint[:16] for part in self.parts(False)]
        return {"data": data, "titles": self.args.title_field, "encoder": self.args.encoder}

    def _describe_data(self) -> dict[str, Any]:
        train, _, test = parts = self.parts(False)
        encodings = [self._tokenizer.encoding(each) for each in train]
        return {
            "documents": [len(part) for part in parts],
            "tokens": sum(len(each.tokens) for each in encodings) / len(train),
            "sentences": sum(len(each.token_breaks) + 1 for each in encodings) / len(train),
            "real": measures.bleu(test[: self.preset.written].texts, test[self.preset.written :]),
        }

    def _machine(self) -> dict[str, Any]:
        device = pick_device(self.args.device)
        packages = ("ppl-models", "torch", "pyro-ppl", "transformers")
        return {
            "versions": {name: version(name) for name in packages},
            "hardware": {
                "cpu": torch.cpu.get_capabilities().get("cpu_name") or platform.machine(),
                "cores": os.cpu_count(),
                "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
                "precision": str(pick_precision("auto", device)).removeprefix("torch."),
            },
        }


def _slug(name: str) -> str:
    return re.sub(r"[^a-z0-9.]+", "-", name.lower()).strip("-")
