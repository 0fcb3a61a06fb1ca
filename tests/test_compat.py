"""What we assume of the private parts of PyMC and PyTensor. Run this first on a new version."""

import ctypes
import inspect
import subprocess
import sys

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.rewriting.basic import dfs_rewriter
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors

import pymc_falsify as pf
from pymc_falsify import _compat
from pymc_falsify.simulators.ode import jit


def value(variable, inputs=None):
    return variable.eval(inputs, mode="FAST_COMPILE")


@pytest.fixture
def double():
    class Double(Op):
        def make_node(self, x):
            return Apply(self, [x], [x.type()])

        def perform(self, node, inputs, outputs):
            outputs[0][0] = 2 * inputs[0]

    return Double()


def test_a_registered_rule_decides_how_an_op_is_vectorised(double):
    _compat.register_vectorize(type(double))(lambda op, node, x: op.make_node(x))
    x = pt.vector()
    assert vectorize_graph(double(x), {x: pt.matrix()}).owner.op is double


def test_numba_calls_an_ops_python_without_a_warning(double, recwarn):
    _compat.call_python_from_numba(type(double))
    x = pt.vector()
    assert pytensor.function([x], double(x), mode="NUMBA")([1.0, 2.0]).tolist() == [2, 4]
    assert not [warning for warning in recwarn if "object mode" in str(warning.message)]


def test_pymc_asks_the_registered_density_and_support_point(double):
    _compat.MeasurableOp.register(type(double))
    _compat.register_logprob(type(double))(lambda op, values, x, **kwargs: values[0] - x)
    _compat.register_support_point(type(double))(lambda op, rv, x: x + 1)
    variable = double(pt.constant([3.0], dtype="float64"))
    assert value(pm.logp(variable, [10.0])) == 7
    assert value(pm.distributions.distribution.support_point(variable)) == 4


def test_a_wrapped_conversion_is_used_for_its_type():
    class Numbers(list):
        pass

    _compat.wrap_tensor_conversion(
        Numbers, lambda convert: lambda x, *rest: convert(x[::-1], *rest)
    )
    assert value(pt.as_tensor_variable(Numbers([1, 2]))).tolist() == [2, 1]


def test_a_simulator_keeps_its_distance_and_summary():
    def distance(epsilon, observed, simulated):
        return -abs(observed - simulated)

    def summary(values):
        return values

    with pm.Model():
        y = pm.Simulator(
            "y", lambda rng, a, size: a, 1.0, distance=distance, sum_stat=summary, observed=1.0
        )
    names = [function.__name__ for function in _compat.simulator_functions(y.owner.op)]
    assert names == ["distance", "summary"]


def test_a_model_prints_a_term_under_its_rules_name():
    with pm.Model() as model:
        pf.Unfalsified("y", pm.Normal("x"), pf.ErrorSidak(1.0), observed=0.0)
    assert "ErrorSidak(" in model.str_repr()


def test_a_density_can_tell_that_the_user_asked_for_the_log_likelihood():
    requests = []

    def logp(observed, mean):
        requests.append(_compat.log_likelihood_request())
        return -((observed - mean) ** 2)

    with pm.Model() as model:
        pm.CustomDist("y", pm.Normal("x"), logp=logp, observed=0.0)
    model.logp()
    assert requests[-1] is None
    idata = xr.DataTree.from_dict({"posterior": xr.Dataset({"x": (("chain", "draw"), [[0.0]])})})
    pm.compute_log_likelihood(idata, model=model, var_names=["y"], progressbar=False)
    assert (model, ["y"]) in requests


def test_an_inner_graph_is_inlined():
    x = pt.scalar()
    (inlined,) = _compat.inline_ofg_node(OpFromGraph([x], [x + 1])(x).owner)
    assert not isinstance(inlined.owner.op, OpFromGraph) and value(inlined, {x: 1}) == 2


def test_an_invalid_parameter_becomes_minus_infinity():
    sigma = pt.scalar()
    rewriter = dfs_rewriter(_compat.local_check_parameter_to_ninf_switch)
    logp = rewrite_graph(pm.logp(pm.Normal.dist(0, sigma), 0.0), (), custom_rewrite=rewriter)
    assert value(logp, {sigma: -1}) == -np.inf


def test_random_variables_are_replaced_by_their_values():
    x, given = pm.Normal.dist(), pt.scalar()
    (replaced,) = _compat.replace_rvs_by_values([x + 1], rvs_to_values={x: given})
    assert value(replaced, {given: 2}) == 3


def test_a_resolved_shape_needs_no_draw():
    length = pt.lscalar()
    x = pm.Normal.dist(size=length)
    (resolved,) = _compat.resolve_shapes([x.shape[0]])
    assert x not in ancestors([resolved]) and value(resolved, {length: 3}) == 3


def test_an_index_is_rebuilt_from_a_nodes_inputs():
    node = pt.matrix()[1:3, 2].owner
    numbers = [int(value(pt.as_tensor(each))) for each in node.inputs[1:]]
    assert tuple(_compat.unflatten_index_variables(numbers, node.op.idx_list)) == (slice(1, 3), 2)


def test_distributions_have_the_ops_that_we_recognise():
    assert isinstance(pm.Flat.dist().owner.op, _compat.FlatRV)
    assert isinstance(pm.HalfFlat.dist().owner.op, _compat.HalfFlatRV)
    simulator = pm.Simulator.dist(lambda rng, a, size: a, 1.0)
    assert isinstance(simulator.owner.op, _compat.SimulatorRV)


def test_a_mixture_s_second_input_is_its_weights():
    node = pm.Mixture.dist([0.25, 0.75], pm.Normal.dist([0, 1])).owner
    assert isinstance(node.op, _compat.MixtureRV)
    assert value(node.inputs[1]).tolist() == [0.25, 0.75]


def test_a_distribution_gives_its_mean():
    assert value(_compat.distribution_mean(pm.Uniform.dist(1, 4))) == 2.5


def test_a_checked_parameter_raises_when_it_is_invalid():
    x = pt.scalar()
    checked = _compat.check_parameters(2 * x, x > 0, msg="x > 0")
    assert value(checked, {x: 1}) == 2
    with pytest.raises(ValueError, match="x > 0"):
        value(checked, {x: -1})


def test_a_draw_s_generator_can_be_found_seeded_and_advanced():
    x = pm.Normal.dist()
    generators, updates = _compat.find_rng_nodes([x]), _compat.collect_default_updates([x])
    assert list(updates) == generators and len(generators) == 1
    draw, found = pytensor.function([], x, updates=updates, mode="FAST_COMPILE"), []
    for _ in range(2):
        _compat.reseed_rngs(generators, 1)
        found.append([float(draw()), float(draw())])
    assert found[0] == found[1] and found[0][0] != found[0][1]


def test_a_full_mass_matrix_is_given_as_a_covariance():
    potential = _compat.QuadPotentialFull(np.array([[2.0, 1.0], [1.0, 3.0]]))
    assert potential.velocity(np.array([1.0, 0.0])).tolist() == [2, 1]


def test_an_elementwise_op_names_its_numpy_function_once_it_is_prepared():
    node = pt.exp(pt.vector()).owner
    node.op.prepare_node(node, None, None, "py")
    assert node.op.nfunc is np.exp and node.op.nfunc_spec[1:] == (1, 1)


def test_a_blockwise_op_says_whether_it_has_a_gufunc():
    op = pt.linalg.det(pt.tensor3()).owner.op
    assert op.gufunc_spec or op.core_op.gufunc_spec


def test_a_call_of_pymc_s_keeps_one_frame_which_can_hold_a_note():
    frames, notes = [], []

    def logp(observed, mean):
        if (frame := _compat.outermost_pymc_frame()) not in frames:
            frames.append(frame)
        notes.append(frame.f_locals.setdefault("a note", len(notes)))
        return -((observed - mean) ** 2)

    with pm.Model() as model:
        x = pm.Normal("x")
        for name in "ab":
            pm.CustomDist(name, x, logp=logp, observed=0.0)
    del frames[:], notes[:]
    model.logp()
    assert len(frames) == 1 and len(notes) > 1 and set(notes) == {0}
    assert _compat.outermost_pymc_frame() is None


def test_the_solver_is_not_fooled_by_an_op_s_name(double):
    type(double).__name__ = "Subtensor"
    ode = pf.ODE(lambda t, y, p, u: double(y) * p.rate, ["rate"], y0=[1])
    with pytest.raises(ValueError, match="cannot compile"):
        ode.simulate([1.0], rate=1)


def test_numba_links_a_registered_implementation(double):
    @_compat.register_funcify_and_cache_key(type(double))
    def triple(op, node, **kwargs):
        return _compat.numba_njit(lambda x: 3 * x), None

    x = pt.vector()
    assert pytensor.function([x], double(x), mode="NUMBA")([1.0]).tolist() == [3]


def test_llvmlite_compiles_and_loads_a_kernel(monkeypatch, tmp_path):
    monkeypatch.setattr(jit, "cache_folder", lambda: tmp_path)
    source = "define double @kernel(double %x) {\n%y = fmul double %x, 7.0\nret double %y\n}"
    assert ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(jit.load(source))(2) == 14


def test_numba_s_compiled_code_calls_the_solver_s_kernels(recwarn):
    rate, ode = pt.dscalar(), pf.ODE(lambda t, y, p, u: -p.rate * y, ["rate"], y0=[1])
    solve = pytensor.function([rate], ode([1.0], rate=rate), mode="NUMBA")
    assert solve(2.0) == pytest.approx(np.exp(-2), rel=1e-3)
    assert not [warning for warning in recwarn if "object mode" in str(warning.message)]


def test_pymcs_smc_kernel_has_the_methods_that_ours_replaces():
    (base,) = pf.SMC.__bases__
    for name in ("initialize", "update_beta_and_weights", "step", "mutate", "sample_stats"):
        ours, theirs = (inspect.signature(getattr(c, name)).parameters for c in (pf.SMC, base))
        assert list(ours) == list(theirs), name


def test_each_smc_chain_starts_with_the_generator_that_its_kernel_saw():
    seen, given = [], []

    class Kernel(pf.SMC):
        def __init__(self, **options):
            seen.extend(rng.bit_generator.state for rng in _compat.smc_chain_generators())
            super().__init__(**options)

        def initialize(self, start, rng):
            given.append(rng.bit_generator.state)
            super().initialize(start, rng)

    with pm.Model():
        pm.Normal("y", pm.Normal("x"), observed=0.0)
        pm.sample_smc(200, Kernel, chains=3, cores=1, random_seed=0, progressbar=False)
    assert len(seen) == 3 and seen == given


def test_only_pf_smc_needs_pymcs_smc_internals():
    code = """
import sys, pymc as pm, pytest
sys.modules["pymc.smc.kernels"] = None
import pymc_falsify as pf
with pm.Model():
    pf.Unfalsified("y", pm.Normal("x"), pf.ErrorSidak(0.1), observed=0.0)
    assert "posterior" in pf.sample(50, random_seed=0, progressbar=False)
with pytest.raises(ImportError, match="Use pf.sample"):
    pf.SMC
"""
    subprocess.run([sys.executable, "-c", code], check=True)
