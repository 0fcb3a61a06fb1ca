"""Model falsification inside PyMC."""

from pymc_falsify.external import *  # noqa: F403
from pymc_falsify.falsifiers import *  # noqa: F403
from pymc_falsify.io import *  # noqa: F403
from pymc_falsify.ode import *  # noqa: F403
from pymc_falsify.sampling import *  # noqa: F403
from pymc_falsify.analysis import *  # noqa: F403
from pymc_falsify.threads import use_cores
from pymc_falsify.results import (
    Evidence,
    ModelFalsified,
    NotConverged,
    evidence,
    evidence_path,
    run_history,
)
