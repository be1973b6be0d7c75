from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
MOST_BYTES = 500_000


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
@pytest.mark.parametrize("size", ["quick", pytest.param("full", marks=pytest.mark.slow)])
def test_a_notebook_runs_and_is_stored_with_small_outputs(path, size, tmp_path, monkeypatch):
    notebook = nbformat.read(path, as_version=4)
    assert all(cell.execution_count for cell in code_cells(notebook))
    assert path.stat().st_size < MOST_BYTES
    assert "site-packages" not in path.read_text(encoding="utf-8")
    monkeypatch.delenv("MPLBACKEND", raising=False)
    if size == "quick":
        monkeypatch.setenv("PYRO_VT_QUICK", "1")
    else:
        monkeypatch.delenv("PYRO_VT_QUICK", raising=False)

    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()

    outputs = [output for cell in code_cells(notebook) for output in cell.outputs]
    assert any("image/png" in output.get("data", {}) for output in outputs)
