import re
import runpy

import matplotlib.pyplot as plt
import pytest
from locations import ROOT
from snippets import code_of

import pymc_falsify as pf

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *ROOT.glob("docs/*.ipynb")]


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda p: p.name)
def test_the_code_on_each_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (script := tmp_path / "page.py").write_text(code_of(page), encoding="utf-8")
    runpy.run_path(str(script), run_name="__main__")
    plt.close("all")


def test_the_api_page_lists_each_public_name_once():
    text = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    listed = re.findall(r"auto(?:class|function|exception):: (\w+)", text)
    assert sorted(listed) == sorted(pf.__all__)


@pytest.mark.slow
def test_a_notebook_gives_the_same_draws_on_one_core_and_two():
    import nbclient
    import nbformat

    notebook = nbformat.read(ROOT / "docs" / "first-model.ipynb", as_version=4)
    check = (
        "print(idata.posterior.equals(pf.sample(model=model, random_seed=0, cores=1).posterior))"
    )
    notebook.cells.append(
        nbformat.v4.new_code_cell(check.replace("cores=1", "cores=1, progressbar=False"))
    )
    nbclient.NotebookClient(notebook, timeout=300).execute()
    assert notebook.cells[-1].outputs[-1].text.strip() == "True"
