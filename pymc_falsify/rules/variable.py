"""A term as an observed variable of a PyMC model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm

from pymc_falsify._compat import (
    collect_default_updates,
    log_likelihood_request,
    register_logprob,
    register_support_point,
    set_print_name,
)
from pymc_falsify.errors.laws import Graph
from pymc_falsify.graph.batching import evaluate
from pymc_falsify.graph.contracts import TermVariable
from pymc_falsify.graph.inputs import known_shape
from pymc_falsify.graph.named_axes import has_named_axes
from pymc_falsify.rules.term import Scorer


def Unfalsified(
    name: str,
    prediction: Any,
    falsifier: Scorer,
    observed: Any = None,
    dims: str | Sequence[str] | None = None,
) -> Graph:
    """Add a falsifier's term to the current model, as an observed variable.

    A predictive draw of the variable is the prediction minus a random error.

    Parameters
    ----------
    name : str
        The variable's name.
    prediction : tensor_like
        The model's prediction of each measurement, or one number for all of them.
    falsifier : Falsifier or Likelihood
        The rule, such as `ErrorSidak(0.1)`.
    observed : array_like or pm.Data
        The measurements. NaN or masked ones are missing, and are not imputed.
    dims : str or sequence of str, optional
        The model's dimensions along which the measurements lie.

    Examples
    --------
    >>> with pm.Model():
    ...     k = pm.Uniform("k", 0, 10)
    ...     y = pf.Unfalsified("y", k * [1, 2], pf.ErrorSidak(0.1), observed=[2.9, 6.1])
    """
    if not isinstance(falsifier, Scorer):
        raise TypeError(
            f"falsifier must be a rule with its errors, such as pf.ErrorSidak(0.1), not "
            f"{falsifier!r}. The order is Unfalsified(name, prediction, falsifier, observed=...)."
        )
    if observed is None:
        raise TypeError(f"Unfalsified({name!r}, ...) needs the measurements: pass observed=.")
    if has_named_axes(prediction) and prediction.ndim:
        dims = tuple(np.atleast_1d(dims or prediction.dims).tolist())
        prediction = prediction.transpose(*dims)
        observed = observed.transpose(*dims) if hasattr(observed, "dims") else observed
    prediction, observed = falsifier.matched(prediction, observed)
    if dims is not None:
        dims = (dims,) if isinstance(dims, str) else tuple(dims)
        _check_dims(dims, observed)
    variable = _random_measurements(falsifier, prediction)
    return pm.modelcontext(None).register_rv(variable, name, observed=observed, dims=dims)


class UnfalsifiedRV(TermVariable):
    """Inputs: the prediction, the rule's inputs, then the random streams of a draw.

    `pm.CustomDist` would do, but registers a class for each variable, which is never freed.
    """

    rule: Scorer

    def __eq__(self, other: object) -> bool:
        # Different rules can have the same draws.
        return super().__eq__(other) is True and self.rule is getattr(other, "rule", None)

    def __hash__(self) -> int:
        return super().__hash__()


@register_logprob(UnfalsifiedRV)
def _log_term(op: UnfalsifiedRV, values: Any, prediction: Graph, *rest: Graph, **_: Any) -> Graph:
    if not op.rule.exact:
        _refuse_pointwise_likelihood(op.rule)
    return op.rule.bind(rest[: len(op.rule.inputs)]).marked(prediction, values[0])


def _refuse_pointwise_likelihood(rule: Scorer) -> None:
    """Stop a user's `pm.compute_log_likelihood` of falsifiers alone, on which ArviZ would fail.

    PyMC asks for it as for any log density, so only the call stack can tell. Its samplers' own
    calls go through, since an error there would lose their draws.
    """
    if (request := log_likelihood_request()) is None:
        return
    model, names = request
    ops = [rv.owner.op for rv in model.observed_RVs if names is None or rv.name in names]
    if all(isinstance(op, UnfalsifiedRV) and not op.rule.exact for op in ops):
        raise TypeError(
            f"{type(rule).__name__} is a falsifier, which gives one verdict on all the "
            "measurements and no likelihood for each, so az.loo cannot use it. Rank its "
            "classes with pf.compare, or sample under pf.Likelihood."
        )


@register_support_point(UnfalsifiedRV)
def _prediction(op: UnfalsifiedRV, variable: Graph, prediction: Graph, *rest: Graph) -> Graph:
    return prediction


def _random_measurements(rule: Scorer, prediction: Graph) -> Graph:
    parameters = [prediction, *rule.inputs]
    slots = [parameter.type() for parameter in parameters]
    bound = rule.bind(slots[1:])
    draw = bound.draw(slots[0])
    updates = collect_default_updates(inputs=slots, outputs=[draw])
    cores = [
        f"({','.join(f'p{index}_{axis}' for axis in range(slot.ndim))})"
        for index, slot in enumerate(slots)
    ]
    streams = ",[rng]" * len(updates)
    op = UnfalsifiedRV(
        inputs=[*slots, *updates],
        outputs=[draw, *updates.values()],
        extended_signature=f"{','.join(cores)}{streams}->{cores[0]}{streams}",
    )
    op.rule = bound
    set_print_name(op, type(rule).__name__)
    return op(*parameters, *updates)


def _check_dims(dims: tuple[str, ...], observed: Graph) -> None:
    known = pm.modelcontext(None).dim_lengths
    if all(dim in known for dim in dims):  # PyMC names an unknown one
        lengths = tuple(int(length) for length in evaluate(*(known[dim] for dim in dims)))
        if lengths != (shape := known_shape(observed)):
            raise ValueError(f"dims {dims} have lengths {lengths}, but observed has shape {shape}.")
