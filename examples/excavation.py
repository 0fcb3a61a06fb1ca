"""An excavation, from choosing its sensors to the chance that its wall deflects too far.

python examples/excavation.py FOLDER

FOLDER holds the three "(Geo)" workbooks of the MeDIUM tutorial, by Pai, Wang and Smith. They
hold 1,426 runs of 200 deflections, 40 at each of five stages, and a model error that depends on the
prediction. The published result is 125 survivors.
"""

import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm

import pymc_falsify as pf

if len(sys.argv) != 2:
    sys.exit(__doc__)
if not find_spec("openpyxl"):
    sys.exit('This example needs the "examples" extra: pip install ".[examples]"')


def sheet(workbook, name, **options):
    path = Path(sys.argv[1], f"{workbook}(Geo).xlsx")
    if not path.is_file():
        sys.exit(f"There is no {path}.")
    return pd.read_excel(path, name, **options).dropna(how="all")


runs = sheet("InitialModelSet", "Prediction")
parameters = runs.filter(like="Parameter").set_axis(["parameter 1", "parameter 2"], axis=1)
predictions = runs.filter(like="Prediction").to_numpy(float)
[measured] = sheet("Measurements", "Measurement", header=None).to_numpy(float)
heights = sheet("Uncertainties", "Measurement Uncertainty").filter(like="distance from toe")
height = heights.dropna().to_numpy(float).ravel()

# The runs are of a 2D model. Its excess over a 3D one is known for two extreme soils, and is taken
# to be linear in the prediction between them.
effects = sheet("Uncertainties", "3D Effects")
stiff_3d, soft_3d, stiff_2d, soft_2d = (
    effects.filter(like=f"{model} {bound} bound").dropna().to_numpy(float).ravel()
    for model in ("3D", "2D")
    for bound in ("upper", "lower")
)
slope = ((soft_2d - soft_3d) - (stiff_2d - stiff_3d)) / (soft_2d - stiff_2d)
intercept = (stiff_2d - stiff_3d) - slope * stiff_2d


def three_dimensional_effects(prediction):
    excess = slope * prediction + intercept
    return pm.Normal.dist(-excess, 0.13 * abs(excess))


errors = pf.combine_errors(measurement=0.1 * height, model=three_dimensional_effects)
falsifier = pf.ErrorSidak(errors, phi=0.95)

# Before the test: which five readings tell most?
layout = pf.place_sensors(predictions, falsifier, 5, random_seed=0)
print("The best five readings:", layout.round(4).to_string(), sep="\n")
pf.plot_placement(layout).savefig("excavation_placement.png")

# After it: what do all 200 say?
result = pf.falsify(predictions, measured, falsifier, parameters)
survivors = pf.survivors(result)
print(result.attrs["summary"], f"Their row numbers add up to {sum(survivors.index):,}.")
print(survivors[parameters.columns].agg(["min", "max"]))
print(pf.check_residuals(result).to_string())

pf.plot_fit(result, errors=errors).savefig("excavation_fit.png")
pf.plot_residual_checks(result).savefig("excavation_checks.png")

slipped = measured + 40 * np.isin(np.arange(200), [20, 75, 130, 170])
print("With four readings 40 mm off:", pf.faulty_sensors(predictions, slipped, falsifier), sep="\n")

# The decision: from the five chosen readings alone, will the last stage pass a limit?
LIMIT = 95.0
last = 160 + predictions[:, 160:].mean(axis=0).argmax()
deflection = {"last stage": predictions[:, last]}


def effects_there(prediction):
    excess = slope[last] * prediction + intercept[last]
    return pm.Normal.dist(-excess, 0.13 * abs(excess))


five = np.where(np.isin(np.arange(200), layout.index), measured, np.nan)
result = pf.falsify(predictions, five, falsifier, parameters)
print("With five readings,", result.attrs["summary"], f"Measured: {measured[last]:.1f} mm.")
print(pf.prediction_bounds(result, deflection, effects_there).round(1))
print(f"Above {LIMIT:g} mm:", pf.exceedance(result, deflection, LIMIT, effects_there), sep="\n")
