"""Runs notebooks from top to bottom, and stores their outputs in them.

python scripts/run_notebooks.py notebooks/*.ipynb
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import nbclient
import nbformat


def executed(path: Path, folder: Path) -> Any:
    """The notebook with its outputs, less the progress bars and the paths of this machine."""
    notebook = nbformat.read(path, as_version=4)
    nbclient.execute(
        notebook,
        cwd=str(folder),
        timeout=3600,
        coalesce_streams=True,
        record_timing=False,
        store_widget_state=False,
    )
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [x for x in cell.outputs if "text" in x or "image/png" in x.data]
            for output in (x for x in cell.outputs if "text" in x):
                for place in (folder.resolve(), Path(sys.executable).parent):
                    output.text = output.text.replace(f"{place}/", "")
    return notebook


if __name__ == "__main__":
    for name in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as scratch:
            nbformat.write(executed(Path(name), Path(scratch)), name)
