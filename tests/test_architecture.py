import ast
import subprocess
import sys
from importlib import import_module

import pytest
from locations import ROOT

SHARED = {"graph", "results", "misses", "accumulator", "weights", "threads", "database", "_compat"}
#: What each layer may import, besides itself and what is shared.
LAYERS = {
    "errors": set(),
    "rules": {"errors"},
    # An emulator reads its runs from the tables that `falsify` takes.
    "simulators": {"tables"},
    "checks": {"errors", "rules"},
    # Only `inference/emulation` knows simulators, since it chooses their runs.
    "inference": {"checks", "simulators"},
    "tables": {"errors", "rules", "checks"},
}
PACKAGE = ROOT / "pymc_falsify"


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def files_of(name):
    return [*PACKAGE.glob(f"{name}.py"), *(PACKAGE / name).rglob("*.py")]


def own_imports(paths):
    assert paths
    names = {name for path in paths for name in imports(path)}
    return {name.split(".")[1] for name in names if name.startswith("pymc_falsify.")}


@pytest.mark.parametrize("layer", sorted(LAYERS))
def test_layers_import_only_what_is_shared(layer):
    assert own_imports(files_of(layer)) <= SHARED | LAYERS[layer] | {layer}


def test_the_sampler_itself_knows_no_simulator():
    paths = [path for path in files_of("inference") if path.parent.name != "emulation"]
    assert "simulators" not in own_imports(paths)


def test_shared_modules_import_no_layer():
    assert own_imports([path for name in SHARED for path in files_of(name)]) <= SHARED


def test_models_use_only_the_public_api():
    import pymc_falsify

    assert own_imports(list((ROOT / "models").glob("*.py"))) <= {*pymc_falsify.__all__, "models"}


def test_one_file_knows_pymcs_smc_interface():
    paths = (ROOT / "pymc_falsify").rglob("*.py")
    users = [path.name for path in paths if any(n.startswith("pymc.smc") for n in imports(path))]
    assert users == ["pymc_kernel.py"]


#: Modules that have no underscore, but that PyMC and PyTensor do not promise to keep either.
UNPROMISED = (
    *(f"pymc.distributions.{name}." for name in ("continuous", "dist_math", "mixture")),
    *(f"pymc.distributions.{name}." for name in ("moments", "simulator")),
    *("pymc.logprob.abstract.", "pymc.logprob.utils.", "pymc.pytensorf.", "pymc.step_methods."),
    *("pytensor.compile.rewriting.", "pytensor.link.", "pytensor.tensor.subtensor.unflatten"),
)


def test_only_the_solver_s_adapters_import_llvmlite_or_extend_numba():
    low_level = ("llvmlite", "numba.extending", "numba.core")
    paths = [p for p in PACKAGE.rglob("*.py") if any(n.startswith(low_level) for n in imports(p))]
    assert sorted(path.name for path in paths) == ["jit.py", "native.py"]


def test_only_compat_imports_private_names_of_pymc_and_pytensor():
    private = [
        (path.name, name)
        for path in PACKAGE.rglob("*.py")
        for name in imports(path)
        if name.startswith(("pymc.", "pytensor.")) and path.name != "_compat.py"
        if "._" in name or name.startswith(UNPROMISED)
    ]
    assert not private


def test_importing_the_package_loads_nothing_heavy():
    heavy = {"numba", "matplotlib", "arviz", "dask", "scipy.stats"}
    code = f"import sys; from pymc_falsify import *; print(sorted({heavy} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_a_fit_with_the_usual_priors_does_not_import_scipys_statistics():
    code = (
        "import sys, pymc as pm, pymc_falsify as pf\n"
        "with pm.Model():\n"
        "    pm.Normal('y', pm.Normal('x'), pm.HalfNormal('s'), observed=[0.1, 0.5, 0.3])\n"
        "    pf.sample(100, random_seed=0, progressbar=False)\n"
        "print('scipy.stats' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_each_deferred_name_is_the_one_that_type_checkers_see():
    import pymc_falsify

    declared = [name for name in imports(PACKAGE / "__init__.py") if name.startswith("pymc_")]
    for module, _, name in (each.rpartition(".") for each in declared):
        assert getattr(pymc_falsify, name) is getattr(import_module(module), name)
    assert {each.rpartition(".")[2] for each in declared} == set(pymc_falsify.__all__)
