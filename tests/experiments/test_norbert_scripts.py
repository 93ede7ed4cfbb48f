import gzip
import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from helpers import stories

SCRIPTS = Path(__file__).parents[2] / "experiments" / "norbert"
# What each prints, and whether it draws a picture.
EXPECTED = {
    "table_1": ("| 1-Deep | ", False),
    "table_2": ("| bleu | low | medium | high |", False),
    "table_3": ("| masked_bleu | low | medium | high |", False),
    "table_4": ("Top: ", False),
    "table_5": ("| GMVAE | ", False),
    "table_6": ("option 1: ", False),
    "table_7": ("option 2: ", False),
    "table_8": ("Top: ", False),
    "figure_3": ("lowest after epoch", True),
    "figure_4": (" of 10 |", True),
    "figure_5": ("| dropout 0.5 | ", True),
    "frozen": ("| Top | masked tokens | ", False),
    "out_of_scope": ("| the layer's log-density | ", False),
    "overfitting": ("| dropout 0.2 | ", True),
    "diversity": ("| Top, noisy | 0 | ", True),
}
NOT_THE_PAPERS = ("overfitting", "diversity", "frozen", "out_of_scope")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder, texts, random = tmp_path_factory.mktemp("data"), stories(190), np.random.default_rng(0)
    files = {"snli/train": texts[:150], "multi30k/train": texts[:140]}
    files |= {"multi30k/valid": texts[140:150], "multi30k/test": texts[150:]}
    for name, lines in (files | {"snli/test": texts[145:]}).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / f"{name}.txt").write_text("\n".join(lines))
    requests = {part: [[t, t.split()[0]] for t in texts[:60]] for part in ("train", "val", "test")}
    requests |= {f"oos_{part}": [["the the", "oos"]] * 20 for part in ("val", "test")}
    (folder / "clinc150").mkdir()
    (folder / "clinc150/data_full.json.gz").write_bytes(
        gzip.compress(json.dumps(requests).encode())
    )
    for part in ("train", "t10k"):
        for kind, header, size, most in (("images-idx3", 16, 784, 256), ("labels-idx1", 8, 1, 10)):
            raw = bytes(header) + random.integers(most, size=200 * size, dtype=np.uint8).tobytes()
            (folder / f"{part}-{kind}-ubyte.gz").write_bytes(gzip.compress(raw))
    return folder


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)


@pytest.mark.parametrize("name", EXPECTED)
def test_the_smoke_preset_runs_and_keeps_its_results(
    name, data, bert, decoder, monkeypatch, capsys
):
    words = [data, "--preset", "smoke", "--out", data, "--encoder", bert, "--judge", decoder]
    script, words = (name, words) if name in NOT_THE_PAPERS else ("paper", [name, *words])
    monkeypatch.setattr(sys, "argv", ["", *map(str, words)])
    printed = []
    for _ in range(2):
        runpy.run_path(str(SCRIPTS / f"{script}.py"), run_name="__main__")
        printed.append(capsys.readouterr())
    text, draws = EXPECTED[name]
    assert text in printed[0].out
    assert "nan" not in printed[0].out or name == "diversity"  # past the end of BERT's curve
    assert "trained on" not in printed[0].err
    assert printed[1].out == printed[0].out
    assert "Computing" not in printed[1].err
    assert (data / "smoke" / f"{name}.png").exists() == draws


def test_variety_and_the_lead_over_bert():
    script = runpy.run_path(str(SCRIPTS / "diversity.py"))
    texts = ["A cat (or dog).", "A cat (or hen).", "A cow (or pig)."]
    assert script["differing"]("A [MASK] (or [MASK]).", texts) == pytest.approx((1 + 2 + 2) / 3)

    def point(variety, plausibility):
        return pd.DataFrame({"masks": [2, 2], "variety": variety, "plausibility": plausibility})

    points = {("BERT", 0): point(0, 2), ("BERT", 1): point(2, -2), ("Top", 0): point(1, -1)}
    top = script["summarise"](points).iloc[-1]
    assert (top.variety, top.plausibility, *top.lead) == (0.5, -0.5, -0.5, -0.5, -0.5)
