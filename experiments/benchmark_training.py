"""HT-HVAE's whole training step beside transformers' Trainer on the plain decoder.

    python experiments/benchmark_training.py DATA --out benchmark.json

All sides draw from the same documents, with the same batch size and precision and no dropout, and
train all of the decoder's weights. Only the texts' own tokens count. Each measurement is a process
of its own, and the sides take turns. Run nothing else meanwhile. Needs Linux or macOS.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

import ppl_models as ppl
from ppl_models.cli.allocator import keep_freed_memory
from ppl_models.data.options import Lengths
from ppl_models.data.tokenizer import Tokenizer
from ppl_models.guides import MeanField
from ppl_models.hardware import pick_device, pick_precision
from ppl_models.nets.pretrained import context_length, load_description

SIDES = {
    "trainer": "Trainer, as it comes",
    "trainer-tuned": "Trainer, with the command's allocator setting and grouping by length",
    "fit": "HT-HVAE by fit, which leaves the allocator alone",
    "command": "HT-HVAE as the command runs it",
}


def choose_texts(args: argparse.Namespace) -> list[str]:
    config, backend = load_description(args.decoder)
    lengths = Lengths(min_tokens=args.min_tokens, max_tokens=args.max_tokens)
    tokenizer = Tokenizer(backend, context_length(config))
    kept = tokenizer.fitting(ppl.Corpus.read(args.data), titles=False, lengths=lengths)
    return kept.texts[: 64 * args.batch_size]


def time_hthvae(args: argparse.Namespace, texts: list[str]) -> tuple[list[float], list[int]]:
    """When each step ended, and its tokens."""
    model, ends = ppl.HTHVAE(args.decoder), []
    run = ppl.fit(
        model,
        MeanField(model),
        texts,
        steps=args.steps,
        topic_steps=0,  # the cheap stage would flatter it
        batch_size=args.batch_size,
        precision=args.precision,
        device=args.device,
        valid_size=0,
        progress=False,
        callbacks=[lambda _: ends.append(now(args))],
    )
    return ends, [record["tokens"] for record in run.history]


def time_trainer(args: argparse.Namespace, texts: list[str]) -> tuple[list[float], list[int]]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.decoder)
    config = transformers.AutoConfig.from_pretrained(args.decoder)
    config.update({name: 0.0 for name in config.to_dict() if name.endswith(("pdrop", "dropout"))})
    model = transformers.AutoModelForCausalLM.from_pretrained(
        args.decoder, config=config, dtype=torch.float32
    )
    start, end = tokenizer.bos_token_id, tokenizer.eos_token_id
    rows = [
        {"input_ids": [start, *ids, end]}
        for ids in tokenizer(texts, add_special_tokens=False).input_ids
    ]
    tokenizer.pad_token = tokenizer.eos_token
    ends, tokens = [], []

    def collate(group: list[dict]) -> dict:
        batch = tokenizer.pad(group, return_tensors="pt")
        tokens.append(int(batch.attention_mask.sum()) - len(group))
        return {**batch, "labels": batch.input_ids.masked_fill(batch.attention_mask == 0, -100)}

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            ends.append(now(args))

    with tempfile.TemporaryDirectory() as folder:
        options = transformers.TrainingArguments(
            folder,
            max_steps=args.steps,
            per_device_train_batch_size=args.batch_size,
            bf16=args.precision == "bfloat16",
            use_cpu=args.device == "cpu",
            train_sampling_strategy="group_by_length" if args.side == "trainer-tuned" else "random",
            save_strategy="no",
            disable_tqdm=True,
        )
        transformers.Trainer(model, options, collate, rows, callbacks=[Clock()]).train()
    return ends, tokens[: len(ends)]


def now(args: argparse.Namespace) -> float:
    if args.device != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter()


def measure(args: argparse.Namespace) -> dict[str, float]:
    if args.side in ("command", "trainer-tuned"):
        keep_freed_memory()
    timed = time_trainer if args.side.startswith("trainer") else time_hthvae
    ends, tokens = timed(args, json.load(sys.stdin))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    if args.device.startswith("cuda"):
        peak = torch.cuda.max_memory_allocated()
    speed = sum(tokens[args.warmup :]) / (ends[-1] - ends[args.warmup - 1])
    return {"tokens_per_second": speed, "peak_gb": peak / 1e9}


def spread(values: list[float], digits: int) -> str:
    middle, low, high = (f"{each(values):.{digits}f}" for each in (statistics.median, min, max))
    return f"{middle} ({low} to {high})"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--decoder", default="distilbert/distilgpt2")
    parser.add_argument("--min-tokens", type=int, default=150)
    parser.add_argument("--max-tokens", type=int, default=300)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--steps", type=int, default=14)
    parser.add_argument("--warmup", type=int, default=4, help="of the steps, those not timed")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--side", help=argparse.SUPPRESS)  # set in each measuring process
    args = parser.parse_args()
    if not 0 < args.warmup < args.steps:
        parser.error("--warmup must be 1 or more, and below --steps")
    device = pick_device(args.device)
    args.device = str(device)
    args.precision = str(pick_precision(args.precision, device)).removeprefix("torch.")
    return args


def main() -> None:
    args = parse_arguments()
    if args.side:
        print(json.dumps(measure(args)))
        return
    texts = json.dumps(choose_texts(args))
    results: dict[str, list[dict[str, float]]] = {side: [] for side in args.sides}
    versions = {"torch": torch.__version__, "transformers": transformers.__version__}
    for side in args.sides * args.repeats:
        command = [sys.executable, *sys.argv, "--side", side]
        printed = subprocess.check_output(command, input=texts, text=True)
        results[side].append(json.loads(printed.splitlines()[-1]))
        saved = {"settings": vars(args), "versions": versions, "results": results}
        args.out.write_text(json.dumps(saved, indent=2, default=str))
    print(f"{args.device}, {args.precision}: median (least to most) of {args.repeats}\n")
    print("| side | tokens a second | peak memory, GB |\n|---|---|---|")
    for side, runs in results.items():
        speed = spread([run["tokens_per_second"] for run in runs], 0)
        print(f"| {SIDES[side]} | {speed} | {spread([run['peak_gb'] for run in runs], 2)} |")


if __name__ == "__main__":
    main()
