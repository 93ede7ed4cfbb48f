from pathlib import Path

import nbformat
import pandas as pd
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell, new_notebook

from helpers import stories

NOTEBOOKS = sorted((Path(__file__).parents[2] / "experiments" / "notebooks").glob("*.ipynb"))


def test_each_notebook_runs_and_shows_pictures_and_results(tmp_path, decoder, bert, monkeypatch):
    """In one kernel, whose start is most of the time. Its names are cleared before each."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # for the kernel: the networks are tiny
    frame = pd.DataFrame({"text": stories(150), "category": ["a", "b"] * 75})
    frame.to_json(tmp_path / "train.jsonl", orient="records", lines=True)
    (tmp_path / "sentences.txt").write_text("\n".join(frame.text))
    notebooks, joined = [nbformat.read(path, as_version=4) for path in NOTEBOOKS], new_notebook()
    for notebook in notebooks:
        settings = next(cell for cell in notebook.cells if cell.cell_type == "code")
        settings.source += f"\nDECODER, ENCODER, STEPS, REFINE = {decoder!r}, {bert!r}, 2, 2"
        joined.cells += [new_code_cell("%reset -f"), *notebook.cells]
    NotebookClient(joined, resources={"metadata": {"path": tmp_path}}).execute()
    assert len(notebooks) == 3
    for notebook in notebooks:
        shown = [out.get("data", {}) for cell in notebook.cells for out in cell.get("outputs", [])]
        assert any("image/png" in each for each in shown)
        assert any("mathjax_ignore" in each.get("text/html", "") for each in shown)
