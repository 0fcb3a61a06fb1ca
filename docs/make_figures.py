"""Draw the manual's figures by running the pages that show them.

Usage: python docs/make_figures.py [PAGE ...], where a page is named as in `fast-ode`.
"""

import contextlib
import runpy
import sys
import tempfile
from pathlib import Path

DOCS = Path(__file__).resolve().parent
code_of = runpy.run_path(str(DOCS.parent / "tests" / "snippets.py"))["code_of"]

illustrated = [
    p.stem for p in DOCS.glob("*.md") if f"(figures/{p.stem}.png)" in p.read_text("utf-8")
]
for name in sys.argv[1:] or illustrated:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("page.py").write_text(code_of(DOCS / f"{name}.md"), encoding="utf-8")
        figure = runpy.run_path("page.py", run_name="__main__")["figure"]
    figure.savefig(DOCS / "figures" / f"{name}.png", dpi=90)
