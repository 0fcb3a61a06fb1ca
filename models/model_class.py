"""Equations and priors, ready to meet data."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Self

import pymc as pm
from pymc.distributions.shape_utils import change_dist_size
from pytensor.tensor.variable import TensorVariable

from pymc_falsify import ODE, Signal, Unfalsified


@dataclass(frozen=True)
class ModelClass:
    """A system with uncertain parameters.

    Attributes
    ----------
    ode : ODE
        The equations.
    priors : mapping
        An unnamed PyMC distribution per parameter, or a number where it is known.
    true : mapping
        The values with which the paper made its data, for `ode.simulate(times, input, **true)`.
    forced : bool
        Whether the equations need an input.
    """

    ode: ODE
    priors: Mapping[str, Any]
    true: Mapping[str, float]
    forced: bool = True

    def with_priors(self, **priors: Any) -> Self:
        """The same class with some priors replaced, by a `.dist()` or by a known number."""
        if unknown := sorted(set(priors) - set(self.ode.params)):
            raise TypeError(f"{unknown} are not among the parameters {list(self.ode.params)}.")
        for name, prior in priors.items():
            if not isinstance(prior, TensorVariable | Real):
                raise TypeError(
                    f"The prior of {name} must be a .dist() or a number, not {prior!r}."
                )
        return replace(self, priors={**self.priors, **priors})

    def model(self, times: Any, input: Signal | None, falsifier: Any, observed: Any) -> pm.Model:
        """A PyMC model with a variable per parameter, and the observed variable `"response"`.

        Parameters
        ----------
        times : array_like
            When the measurements were made.
        input : Signal or None
            The force or ground acceleration. None if the class was given a `forcing`.
        falsifier : Falsifier or Likelihood
            The rule, such as `ErrorSidak(0.1)`.
        observed : array_like
            The measurements.
        """
        with pm.Model(model=None) as model:
            for name, prior in self.priors.items():
                if isinstance(prior, TensorVariable):
                    # A copy with its own random stream, as one law may serve twice.
                    model.register_rv(change_dist_size(prior, (), expand=True), name)
            Unfalsified("response", self.response(model, times, input), falsifier, observed)
        return model

    def response(self, model: pm.Model, times: Any, input: Signal | None = None) -> TensorVariable:
        """The symbolic response of `model`'s variables to any input, for `predict`."""
        if self.forced and input is None:
            raise ValueError("This class needs an input: pass a Signal after the times.")
        if input is not None and not self.forced:
            raise ValueError(
                "This class has its own forcing, so it would ignore the input. Pass None, or "
                "build the class without forcing=."
            )
        values = {
            name: model[name] if isinstance(prior, TensorVariable) else prior
            for name, prior in self.priors.items()
        }
        return self.ode(times, input, **values)


def check_choice(name: str, value: Any, choices: Any) -> None:
    if value not in list(choices):
        raise ValueError(f"{name} must be one of {list(choices)}, not {value!r}.")
