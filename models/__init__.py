"""The systems of the two papers, written on the public API alone."""

from pymc_falsify.models.buildings import ISOLATORS, building
from pymc_falsify.models.ground_motion import synthetic_ground_motion
from pymc_falsify.models.model_class import ModelClass
from pymc_falsify.models.oscillators import bouc_wen, oscillator
from pymc_falsify.models.toys import toy

__all__ = [
    "ISOLATORS",
    "ModelClass",
    "bouc_wen",
    "building",
    "oscillator",
    "synthetic_ground_motion",
    "toy",
]
