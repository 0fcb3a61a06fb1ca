"""Where tests find their data."""

import json
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
REFERENCE = ROOT / "tests" / "reference"


def reference(name):
    """Values computed independently of the library."""
    return json.loads((REFERENCE / f"{name}.json").read_text())


def shared(relative):
    """A file that is not ours to ship. The test is skipped where it is absent."""
    path = ROOT.parent / "shared" / relative
    if not path.exists():
        pytest.skip(f"shared/{relative} is not beside this checkout")
    return path
