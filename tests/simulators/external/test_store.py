"""Stored runs are never stale and never lost."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pymc as pm
import pytest
from locations import ROOT
from small_models import run

import pymc_falsify as pf
from pymc_falsify import database
from pymc_falsify.graph.calls import one_call

X = np.array([1.0, 2.0, 3.0])
SMALL = {"draws": 25, "particles": 100}


class Deck:
    """A simulator that reads its load from a file, and applies it where `k` is below `limit`."""

    def __init__(self, folder, limit=np.inf):
        self.file, self.limit, self.calls = folder / "deck", limit, []
        self.edit(1)

    def edit(self, load):
        self.file.write_text(str(load))

    def __call__(self, k):
        self.calls.append(k)
        return X / k * (float(self.file.read_text()) if k < self.limit else 1)


def model_of(external, observed=X / 2):
    with pm.Model() as model:
        fit = pm.Deterministic("fit", external(k=pm.Uniform("k", 1, 40)))
        pf.Unfalsified("y", fit, pf.ErrorSidak(0.05), observed=observed)
    return model


@pytest.mark.parametrize(("limit", "load", "right"), [(np.inf, 5, 10), (2.5, 0.7, 1.4)])
def test_sampling_again_after_an_edit_gives_the_new_posterior(limit, load, right, tmp_path):
    deck = Deck(tmp_path, limit)
    model = model_of(pf.External(deck, 3))
    first = run(model, **SMALL)
    deck.calls.clear()
    assert run(model, **SMALL).equals(first) and len(deck.calls) == 2
    deck.edit(load)
    again = run(model, **SMALL)
    assert again.equals(run(model_of(pf.External(deck, 3)), **SMALL))
    assert again.posterior["k"].median() == pytest.approx(right, rel=0.05)


@pytest.mark.parametrize("keyword", ["store", "checkpoint"])
@pytest.mark.parametrize("limit", [np.inf, 2.5])
def test_a_file_is_refused_after_an_edit_and_left_intact(keyword, limit, tmp_path):
    deck, path = Deck(tmp_path, limit), tmp_path / "runs"

    def sample():
        external = pf.External(deck, 3, store=path if keyword == "store" else None)
        return run(model_of(external), checkpoint=None if keyword == "store" else path, **SMALL)

    first, stored = sample(), path.read_bytes()
    deck.edit(1.003)
    with pytest.raises(ValueError, match=r"predicts differently.*left as it is"):
        sample()
    assert path.read_bytes() == stored
    deck.edit(1)
    deck.calls.clear()
    assert sample().equals(first) and len(deck.calls) == 2


def test_a_store_is_checked_at_the_posterior_of_the_model_that_asks(tmp_path):
    deck = Deck(tmp_path, limit=2.5)
    external = pf.External(deck, 3, store=tmp_path / "runs")
    run(model_of(external), **SMALL)
    run(model_of(external, X / 10), **SMALL)
    deck.edit(0.7)
    with pytest.raises(ValueError, match="predicts differently"):
        run(model_of(external), **SMALL)


def test_sampling_with_another_seed_drops_the_runs_from_before_an_edit(tmp_path):
    external = pf.External(deck := Deck(tmp_path), 3)
    run(model_of(external), **SMALL)
    deck.edit(5)
    run(model_of(external), random_seed=1, **SMALL)
    parameters, predictions = external.runs()
    np.testing.assert_allclose(predictions[0], 5 / parameters["k"])


def test_a_store_never_mixes_two_functions_and_can_be_deleted(tmp_path):
    deck, path = Deck(tmp_path), tmp_path / "runs"
    external = pf.External(deck, 3, store=path)
    external.simulate(k=1)
    deck.edit(2)
    with pytest.raises(ValueError, match="predicts differently"):
        external.simulate(k=2)
    path.unlink()
    np.testing.assert_array_equal(external.simulate(k=1), 2 * X)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["deck", "runs"]


def test_new_parameters_need_no_check_and_an_edit_between_calls_is_still_noticed(tmp_path):
    deck = Deck(tmp_path)
    external = pf.External(deck, 3)
    for k, load in enumerate([1, 5, 1], start=1):
        deck.edit(load)
        external.simulate(k=k)
    assert deck.calls == [1, 2, 3]
    np.testing.assert_array_equal(external.simulate(k=X), X / X[:, None])


def test_an_edit_that_mends_a_divergence_is_noticed():
    fill = [np.nan]
    external = pf.External(lambda k: k if k < 5 else fill[0], ())
    external.simulate(k=range(6))
    fill[0] = 5
    np.testing.assert_array_equal(external.simulate(k=range(6)), range(6))


def test_predict_with_an_old_result_gives_the_new_outputs(tmp_path):
    deck = Deck(tmp_path)
    model = model_of(pf.External(deck, 3))
    idata = run(model, **SMALL)
    for load, used in ((5, model_of(pf.External(deck, 3))), (3, model)):
        deck.edit(load)
        np.testing.assert_allclose(pf.predict(idata, "fit", used), load * idata.posterior["fit"])


def test_a_stock_sampler_checks_once_and_a_compiled_function_at_every_call(tmp_path):
    deck = Deck(tmp_path)
    with pm.Model() as model:
        pm.Normal("y", pf.External(deck, 3)(k=pm.Uniform("k", 1, 3)), 0.1, observed=X / 2)
        compiled = {"mode": "FAST_COMPILE"}
        options = {"chains": 1, "progressbar": False, "compute_convergence_checks": False}
        step = pm.Metropolis(compile_kwargs=compiled)
        pm.sample(50, tune=0, step=step, random_seed=0, compile_kwargs=compiled, **options)
    assert len(deck.calls) == len(set(deck.calls)) > 40
    logp, point = model.compile_logp(**compiled), model.initial_point()
    before = logp(point)
    deck.edit(2)
    assert logp(point) < before - 100


@pytest.mark.parametrize("digits", [1e-12, 1e-7, 1e-5])
def test_a_program_whose_last_digits_vary_is_the_same_program(digits, tmp_path):
    rng, scale = np.random.default_rng(0), [1.0]

    def noisy(k):
        return scale[0] * k * np.array([1e9, 1, 1e-6]) * (1 + digits * rng.normal(size=3))

    external = pf.External(noisy, 3, store=tmp_path / "runs")
    first = external.simulate(k=X)
    for _ in range(20):
        np.testing.assert_array_equal(external.simulate(k=X), first)
    scale[0] = 1.003
    with pytest.raises(ValueError, match="predicts differently"):
        external.simulate(k=X)


def test_a_small_edit_of_a_small_output_is_noticed():
    strain = [1e-4]
    external = pf.External(lambda k: [1e8 * k, strain[0]], 2)
    external.simulate(k=1)
    strain[0] *= 1.01
    assert external.simulate(k=1)[1] == strain[0]


def test_a_check_that_cannot_be_made_keeps_the_runs(tmp_path):
    deck = Deck(tmp_path)
    external = pf.External(deck, 3)
    external.simulate(k=X)
    deck.file.unlink()
    with pytest.raises(RuntimeError, match=r"cannot be checked.*FileNotFoundError.*are kept"):
        external.simulate(k=X)
    assert len(external.runs()[0]) == 3


def test_runs_are_tables_with_a_column_per_number(tmp_path):
    def fn(k, n):
        return [[k[0] * (1 / n), k[1]]] if n < 9 else [[np.inf, 0]]

    external = pf.External(fn, (1, 2), param_shapes={"k": 2}, store=tmp_path / "runs", retries=0)
    assert list(external.runs()[0]) == ["k[0]", "k[1]"] and external.runs()[1].shape == (0, 2)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        external.simulate(k=[1.0, 2.0], n=[2, 0, 9])
    later = pf.External(fn, (1, 2), store=tmp_path / "runs")
    parameters, predictions = later.runs()
    assert parameters.to_dict("list") == {"k[0]": [1, 1], "k[1]": [2, 2], "n": [2, 9]}
    np.testing.assert_array_equal(predictions, [[0.5, 2], [np.nan, np.nan]])
    assert later.failed_runs()["n"].tolist() == [0]
    assert "ZeroDivisionError" in later.failed_runs()["error"][0]
    result = pf.falsify(predictions, [0.5, 2], pf.ErrorSidak(0.1), parameters=parameters)
    assert len(pf.survivors(result)) == 1


def test_runs_beyond_the_memory_limit_are_not_evicted(monkeypatch):
    monkeypatch.setattr(database, "CACHE_KIB", 64)
    calls = []
    external = pf.External(lambda k: calls.append(k) or np.full(1000, k), 1000)
    with one_call():
        for _ in range(2):
            np.testing.assert_array_equal(external.simulate(k=range(200))[:, -1], range(200))
    assert len(calls) == 200


@pytest.mark.parametrize("content", [b"x", b"my thesis" * 100, b"SQLite format 3\0 torn"])
def test_a_file_that_is_no_store_is_refused_and_left_alone(content, tmp_path):
    (path := tmp_path / "runs").write_bytes(content)
    with pytest.raises(ValueError, match="not a run store"):
        pf.External(abs, (), store=path).runs()
    assert path.read_bytes() == content


def test_a_full_disk_gives_a_clear_error_and_loses_no_run(tmp_path):
    resource = pytest.importorskip("resource")
    calls, limits = [], resource.getrlimit(resource.RLIMIT_FSIZE)

    def fn(k):
        calls.append(k)
        if k == 20 and calls.count(20) == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1, limits[1]))
        return k * X

    external = pf.External(fn, 3, store=tmp_path / "runs")
    try:
        with pytest.raises(OSError, match=r"Cannot write to the run store.*disk has room"):
            external.simulate(k=range(50))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(pf.External(fn, 3, store=tmp_path / "runs").runs()[0]) == 20
    np.testing.assert_array_equal(external.simulate(k=range(50)), np.outer(range(50), X))
    assert len(calls) == 50 + 2


def test_two_processes_share_a_store(tmp_path):
    code = (
        "import sys, pymc_falsify as pf; start = int(sys.argv[2]); "
        "pf.External(lambda k: 2 * k, (), store=sys.argv[1]).simulate(k=range(start, start + 2000))"
    )

    def fill(start):
        subprocess.run([sys.executable, "-c", code, tmp_path / "runs", start], check=True, cwd=ROOT)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(fill, ["0", "1000"]))
    parameters, predictions = pf.External(abs, (), store=tmp_path / "runs").runs()
    assert sorted(parameters["k"]) == list(range(3000))
    np.testing.assert_array_equal(predictions[0], 2 * parameters["k"])
