from pathlib import Path

import nbformat
import pandas as pd
import pytest
from nbclient import NotebookClient

from helpers import stories

NOTEBOOKS = sorted((Path(__file__).parents[2] / "experiments" / "notebooks").glob("*.ipynb"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_shows_pictures_and_results(path, tmp_path, decoder, bert, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # for the kernel: the networks are tiny
    frame = pd.DataFrame({"text": stories(150), "category": ["a", "b"] * 75})
    frame.to_json(tmp_path / "train.jsonl", orient="records", lines=True)
    (tmp_path / "sentences.txt").write_text("\n".join(frame.text))
    notebook = nbformat.read(path, as_version=4)
    settings = next(cell for cell in notebook.cells if cell.cell_type == "code")
    settings.source += f"\nDECODER, ENCODER, STEPS, REFINE = {decoder!r}, {bert!r}, 2, 2"
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [each.get("data", {}) for cell in notebook.cells for each in cell.get("outputs", [])]
    assert any("image/png" in each for each in outputs)
    assert any("mathjax_ignore" in each.get("text/html", "") for each in outputs)
