"""Residuals of an emulator's prediction, changed so that its error cannot falsify a model."""

import pytensor.tensor as pt

from pymc_falsify.errors.laws import ErrorLaw, Gaussian, Graph
from pymc_falsify.graph.uncertainty import EmulatorError

#: A residual may be moved by so many of the emulator's stated standard deviations.
REACH = 4.0
#: A Gaussian law takes in so many of them. Its bounds lie near 3σ, so the two reach about as far.
MARGIN = 1.5


def allow_for(error: EmulatorError, residuals: Graph, law: ErrorLaw) -> Graph:
    """Residuals that are no more extreme under `law` than those of the real simulator would be.

    A Gaussian law takes the emulator's variance into its own. No other has so simple a sum.
    """
    centre = law.centre()
    standard, _, scale = law.standard_form()
    if not isinstance(standard, Gaussian):
        return drawn_in(error, residuals, centre)
    offsets = residuals - centre
    return centre + offsets / pt.sqrt(1 + pt.sqr(MARGIN * error.size(offsets) / scale))


def drawn_in(error: EmulatorError, residuals: Graph, centre: Graph) -> Graph:
    """Each residual, moved as near to the `centre` as the emulator's error allows."""
    offsets = residuals - centre
    reach = REACH * error.size(offsets)
    return residuals - pt.clip(offsets, -reach, reach)
