"""What a trained HT-HVAE loses when one part is held at its mean output.

    python experiments/ablate.py RUN DATA

DATA is held-out text. Every row scores the same draws of the latents. A part that costs nothing
here is idle. One that costs something is in use, though a model trained without it might make up
the loss elsewhere.
"""

import argparse
from collections.abc import Callable

import torch
from torch import Tensor, nn

import ppl_models as ppl
from ppl_models.allocator import keep_freed_memory
from ppl_models.cli.printing import markdown

PARTS = {
    "the gate": "decoder.topics.gate",
    "the map to the decoder's input": "decoder.planning.to_input",
    "the map to its output": "decoder.planning.to_output",
    "the planner's linear map": "planner.linear",
    "the planner's MLP": "planner.mlp",
    "the planner's GRU": "planner.gru",
}
Output = Tensor | tuple[Tensor, Tensor]  # a GRU also returns its last state


def vectors(output: Output) -> Tensor:
    return output[0] if isinstance(output, tuple) else output


def with_mean_outputs(
    parts: dict[str, nn.Module], work: Callable[[], Tensor]
) -> tuple[Tensor, dict[str, Tensor]]:
    seen: dict[str, list[Tensor]] = {name: [] for name in parts}
    hooks = [
        part.register_forward_hook(
            lambda _, __, output, name=name: seen[name].append(vectors(output).flatten(0, -2))
        )
        for name, part in parts.items()
    ]
    result = work()
    for hook in hooks:
        hook.remove()
    return result, {name: torch.cat(outputs).mean(0) for name, outputs in seen.items()}


def hold(part: nn.Module, value: Tensor) -> torch.utils.hooks.RemovableHandle:
    def replace(_: nn.Module, __: object, output: Output) -> Output:
        held = value.expand_as(vectors(output))
        return (held, output[1]) if isinstance(output, tuple) else held

    return part.register_forward_hook(replace)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("data")
    parser.add_argument("--limit", type=int, default=48)
    args = parser.parse_args()
    keep_freed_memory()
    run = ppl.load(args.run)
    corpus = run.model.keep(ppl.Corpus.read(args.data))[: args.limit]
    modules = dict(run.model.named_modules())
    parts = {name: modules[path] for name, path in PARTS.items() if path in modules}

    def elbo() -> Tensor:
        return torch.tensor(run.evaluate(corpus, estimator="is", particles=1).per_document.elbo)

    whole, means = with_mean_outputs(parts, elbo)
    rows = []
    for name, part in parts.items():
        with hold(part, means[name]):
            lost = whole - elbo()
        rows.append([name, f"{lost.mean():.2f} ± {lost.std() / len(lost) ** 0.5:.2f}"])
    print(
        markdown(["held at its mean", "nats a document lost, with the standard error"], rows),
        end="",
    )


if __name__ == "__main__":
    main()
