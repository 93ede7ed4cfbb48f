"""Tables 1 to 7 of the HT-HVAE paper. Rows that have a result in --out are not run again."""

import argparse
from pathlib import Path

import report
from plan import PRESETS, RESCORED, ROWS, SEARCHED
from rows import DATASET, Rows

from ppl_models.allocator import keep_freed_memory

# Each trained row, and then those that score it again.
NAMES = [
    name for row in ROWS for name in (row, *(n for n, own in RESCORED.items() if own.of == row))
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", help="one file to split, or training, validation, test")
    parser.add_argument("--preset", choices=PRESETS, default="cpu")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--rows", nargs="*", choices=NAMES, metavar="ROW", help="run these alone")
    parser.add_argument("--text-field", default="text")
    parser.add_argument("--title-field", help="for table 7")
    parser.add_argument("--min-tokens", type=int, default=150)
    parser.add_argument("--max-tokens", type=int, default=300)
    parser.add_argument("--decoder", help="in place of the preset's")
    parser.add_argument("--encoder", default="google-bert/bert-base-uncased", help="Optimus's")
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()
    if len(args.data) not in (1, 3):
        parser.error("Give one file, or three.")
    possible = [n for n in NAMES if args.title_field or n in RESCORED or not ROWS[n].titled]
    if {*(args.rows or ())} - {*possible}:
        parser.error("The rows with titles need --title-field.")
    keep_freed_memory()

    rows = Rows(args)
    data = rows.result(DATASET)
    for name in possible if args.rows is None else args.rows:
        rows.result(name)
    results = {name: rows.result(name) for name in NAMES if rows.file(name).exists()}
    searches = {name: rows.search(name) for name in SEARCHED if name in results}
    text = report.as_page(data, searches, results)
    (rows.out / "tables.md").write_text(text, encoding="utf-8")
    report.plot(data, results).savefig(rows.out / "bleu.png", dpi=110)
    print(text)


if __name__ == "__main__":
    main()
