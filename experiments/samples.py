"""Unselected samples of each kind of steering, as Markdown.

    python experiments/samples.py RUN STEERED_RUN DATA [--titled TITLED_RUN]

DATA is held-out text with the fields `title` and `category`. The sources are its first documents,
and every draw has seed 0.
"""

import argparse
import textwrap
from collections.abc import Iterable

import ppl_models as ppl
from ppl_models.allocator import keep_freed_memory

OPENING = "We observe a black hole. Its jet"
DRAFT = (
    "We study the colourings of planar graphs. We prove a new bound on their chromatic number. "
    "The proof uses the discharging method."
)
TITLES = ["Dark matter in dwarf galaxies", "Detecting objects in video with transformers"]


def section(heading: str, labels: Iterable[str], texts: list[str]) -> None:
    """Indented, so that nothing in a text is read as markup."""
    print(f"## {heading}\n")
    for label, text in zip(labels, texts, strict=True):
        for part in (f"[{label}]", text):
            print(textwrap.indent(textwrap.fill(part, 110), "    "))
        print(flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("run", "steered_run", "data"):
        parser.add_argument(name)
    parser.add_argument("--titled", help="a run that is conditional on a title")
    parser.add_argument("--categories", nargs=2, default=["math.AP", "cs.CV"])
    parser.add_argument("--max-length", type=int, default=512, help="of a written text")
    args = parser.parse_args()
    keep_freed_memory()
    plain, steered = map(ppl.load, (args.run, args.steered_run))
    corpus = steered.model.keep(ppl.Corpus.read(args.data))
    sources, how = corpus[:2], {"seed": 0, "max_length": args.max_length}
    names = [f"source: {each.fields['title']}" for each in sources]
    start, end = ([d for d in corpus if d.fields["category"] == c] for c in args.categories)
    direction = steered.direction(start, end)

    section("From the prior", "12", plain.generate(2, **how))
    section("Like a document", names, steered.generate(like=sources, **how))
    section("From its z_t alone", names, steered.generate(like=sources, keep="global", **how))
    steps = ["the first source", "halfway", "the second source"]
    section("Between the two", steps, steered.interpolate(*sources, n=3, **how))
    section("After an opening", [OPENING], steered.generate(opening=OPENING, **how))
    rewritten = steered.rewrite(DRAFT, sentence=1, n=2, **how)
    section("One sentence rewritten", ["given", "1", "2"], [DRAFT, *rewritten])
    moved = [
        steered.generate(like=start[:1], keep="global", shift=strength * direction, **how)[0]
        for strength in (0, 1.5)
    ]
    labels = [f"source: {start[0].fields['title']}", "the same, at strength 1.5"]
    section("From {} towards {}".format(*args.categories), labels, moved)
    if args.titled:
        section(
            "By a title", TITLES, ppl.load(args.titled).generate(len(TITLES), title=TITLES, **how)
        )


if __name__ == "__main__":
    main()
