"""Run an example as a user would."""

import os
import subprocess
import sys

from locations import ROOT


def run_example(folder, name, *arguments):
    done = subprocess.run(
        [sys.executable, ROOT / "examples" / name, *arguments],
        cwd=folder,
        env={**os.environ, "MPLBACKEND": "agg"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "warning" not in (done.stdout + done.stderr).lower()
    (folder / "output.txt").write_text(done.stdout, encoding="utf-8")
    assert list(folder.glob("*.png"))
    return done.stdout
