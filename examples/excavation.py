"""An excavation whose model error depends on the prediction: 1,426 runs against 200 deflections.

python examples/excavation.py FOLDER

FOLDER holds the three "(Geo)" workbooks of the MeDIUM tutorial, by Pai, Wang and Smith. Its
published result is 125 survivors.
"""

import sys
from importlib.util import find_spec
from pathlib import Path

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
result = pf.falsify(predictions, measured, pf.ErrorSidak(errors, phi=0.95), parameters)
survivors = pf.survivors(result)
print(result.attrs["summary"], f"Their row numbers add up to {sum(survivors.index):,}.")
print(survivors[parameters.columns].agg(["min", "max"]))
print(pf.check_residuals(result).to_string())

pf.plot_fit(result, errors=errors).savefig("excavation_fit.png")
pf.plot_residual_checks(result).savefig("excavation_checks.png")
