"""A time limit that holds whatever the function does.

A thread cannot be stopped, and a solver abandoned in one would share its state with the next run.
So a limited run gets a process group of its own, which can be killed whole.
"""

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import cloudpickle

# Says when the function is loaded, so that the clock leaves out Python's start and the imports.
_CHILD = """
import os, pickle, sys
folder, *sys.path[:] = sys.argv[1:]
ready = os.dup(1)
os.dup2(2, 1)
import cloudpickle
try:
    with open(os.path.join(folder, "task"), "rb") as file:
        task = pickle.load(file)
    os.close(ready)
    outcome = True, task()
except Exception as error:
    outcome = False, f"{type(error).__name__}: {error}"
with open(os.path.join(folder, "outcome"), "wb") as file:
    cloudpickle.dump(outcome, file)
"""


def with_timeout(task: Callable[[], Any], seconds: float) -> Callable[[], Any]:
    """`task`, raising `TimeoutError` after `seconds`."""
    return partial(_run_limited, cloudpickle.dumps(task), seconds)


def _run_limited(task: bytes, seconds: float) -> Any:
    with TemporaryDirectory(prefix="pymc-falsify-") as folder:
        Path(folder, "task").write_bytes(task)
        with subprocess.Popen(
            [sys.executable, "-c", _CHILD, folder, *sys.path],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            start_new_session=True,
        ) as child:
            try:
                child.stdout.read()  # type: ignore[union-attr]
                code = child.wait(seconds)
            except subprocess.TimeoutExpired:
                raise TimeoutError(f"no result after timeout={seconds:g} s") from None
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL) if hasattr(os, "killpg") else child.kill()
        outcome = Path(folder, "outcome")
        if code or not outcome.exists():
            raise RuntimeError(f"its process ended with exit code {code} and no result")
        succeeded, result = pickle.loads(outcome.read_bytes())
    if not succeeded:
        raise RuntimeError(result)
    return result
