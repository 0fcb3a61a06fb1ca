"""The package as a stranger gets it, outside the checkout."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest
from locations import ROOT
from snippets import code_of

pytestmark = pytest.mark.slow

#: The oldest supported Python, and the newest that PyMC supports.
PYTHONS = ["python3.12", "python3.15"]
CHECK = """
from importlib.util import find_spec
from pymc_falsify import models
assert "site-packages" in models.__file__ and find_spec("models") is None
assert find_spec("dask") is None
models.building()
"""


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Built from a clone, so that only committed files count."""
    folder = tmp_path_factory.mktemp("sources")
    subprocess.run(["git", "clone", "-q", ROOT, folder / "clone"], check=True)
    subprocess.run([sys.executable, "-m", "build", "-o", folder, folder / "clone"], check=True)
    return {
        "wheel": next(folder.glob("*.whl")),
        "sdist": next(folder.glob("*.tar.gz")),
        "git": f"git+{(folder / 'clone').as_uri()}",
    }


def test_the_archives_hold_what_users_need(sources):
    assert "pymc_falsify/py.typed" in zipfile.ZipFile(sources["wheel"]).namelist()
    with tarfile.open(sources["sdist"]) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert {"CITATION.cff", "CHANGELOG.md", "LICENSE"} <= names


@pytest.mark.parametrize("python", PYTHONS)
@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_a_clean_install_runs_the_readmes_examples(sources, kind, python, tmp_path):
    if not shutil.which(python) or subprocess.run([python, "-V"], cwd=ROOT).returncode:
        pytest.skip(f"{python} is not on the PATH")
    subprocess.run([python, "-m", "venv", tmp_path / "env"], check=True, cwd=ROOT)
    installed = tmp_path / "env" / "bin" / "python"
    subprocess.run(
        [installed, "-m", "pip", "install", "-q", "--no-compile", sources[kind]], check=True
    )
    readme = ROOT / "README.md"
    (tmp_path / "first.py").write_text(code_of(readme, blocks=1) + CHECK, encoding="utf-8")
    (tmp_path / "all.py").write_text(code_of(readme), encoding="utf-8")

    def run(script, home):
        options = {"env": {"PATH": os.environ["PATH"], "HOME": str(home)}, "cwd": tmp_path}
        return subprocess.run([installed, "-B", script], capture_output=True, text=True, **options)

    # Nobody, not even root, can write below a file. PyMC's own samplers need a home to compile in.
    no_home, before = tmp_path / "first.py" / "home", set((tmp_path / "env").rglob("*"))
    done, whole = run("first.py", no_home), run("all.py", tmp_path)
    without_extra = run(ROOT / "examples" / "frame_opensees.py", no_home)
    written = set((tmp_path / "env").rglob("*")) - before
    shutil.rmtree(tmp_path / "env")
    assert done.returncode == 0, done.stderr
    assert whole.returncode == 0, whole.stderr
    assert "log_evidence" in done.stdout
    assert not written
    assert ".[examples]" in without_extra.stderr
