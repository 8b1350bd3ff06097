"""Execute every notebook and save its outputs; or, with --check, only see that each runs."""

import base64
import os
import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient

os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
for path in sorted(Path(__file__).parent.glob("*.ipynb")):
    print(path.name, flush=True)
    notebook = nbformat.read(path, as_version=4)
    # Times and the state of sliders would change the file at every run.
    client = NotebookClient(notebook, timeout=600, record_timing=False, store_widget_state=False)
    client.execute(cwd=path.parent)
    for cell in notebook.cells:  # progress and libraries' warnings tell only of this machine
        if "outputs" in cell:
            cell.outputs = [one for one in cell.outputs if one.get("name") != "stderr"]
    if "--check" not in sys.argv:
        nbformat.write(notebook, path)
        for cell in notebook.cells:
            if figure := cell.metadata.get("figure"):  # which the manual shows too
                png = base64.b64decode(cell.outputs[-1].data["image/png"])
                (path.parent / figure).write_bytes(png)
