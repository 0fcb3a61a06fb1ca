"""The load test of the Crêt de l'Anneau bridge: 1,024 finite-element runs against 7 sensors.

python examples/bridge.py FOLDER

FOLDER holds the three "(Structural)" workbooks of the MeDIUM tutorial, by Pai, Wang and Smith.
Its published result is five survivors.
"""

import sys
from pathlib import Path

import pandas as pd
import pymc as pm

import pymc_falsify as pf

if len(sys.argv) != 2:
    sys.exit(__doc__)


def sheets(workbook):
    """Each sheet's table, without empty rows and columns or a title above it."""
    path = Path(sys.argv[1], f"{workbook}(Structural).xlsx")
    tables = {}
    for name, cells in pd.read_excel(path, sheet_name=None, header=None).items():
        filled = cells.notna().sum(axis=1)
        started = (filled > filled.max() / 2).cummax()
        if started.any():
            tables[name.strip().lower()] = cells[started & (filled > 0)].dropna(axis=1, how="all")
    return tables


def error_law(name, sheet):
    """Below its header, a sheet has a row per sensor: its ID, the law, and two numbers."""
    rows = sheet.iloc[1:].set_index(sheet.columns[0]).loc[sensors]
    kinds, numbers = set(rows.iloc[:, 0].str.strip().str.lower()), rows.iloc[:, 1:].to_numpy(float)
    if kinds == {"normal"}:
        return pm.Normal.dist(*numbers.T)
    if kinds == {"uniform"}:  # some rows list the larger bound first
        return pm.Uniform.dist(numbers.min(axis=1), numbers.max(axis=1))
    sys.exit(f"The sheet {name!r} must be all Normal or all Uniform, not {sorted(kinds)}.")


uncertainties = sheets("Uncertainties")
sensors = uncertainties["measurement"].iloc[1:, 0].tolist()
laws = {name: error_law(name, sheet) for name, sheet in uncertainties.items()}
errors = pf.combine_errors(measurement=laws.pop("measurement"), model=list(laws.values()))
falsifier = pf.ErrorSidak(errors, phi=0.95)

[measurements] = sheets("Measurements").values()
measured = measurements.set_axis(sensors, axis=1)

# The header only says "Parameter" or "Prediction" above each column.
[model_set] = sheets("InitialModelSet").values()
kind, runs = model_set.iloc[0].str.strip().str.lower(), model_set.iloc[1:].reset_index(drop=True)
predictions = runs.loc[:, kind == "prediction"].set_axis(sensors, axis=1)
parameters = runs.loc[:, kind == "parameter"]
parameters.columns = [f"parameter {number + 1}" for number in range(parameters.shape[1])]

result = pf.falsify(predictions, measured, falsifier, parameters)
print(result.attrs["summary"], pf.survivors(result), sep="\n")
print("\nWhich sensors falsify the others:", pf.falsified_by(result).round(2), sep="\n")
validation = pf.leave_one_out(predictions, measured, falsifier)
print("\nEach sensor, predicted without it:", validation.round(1), sep="\n")

pf.plot_survivors(result).savefig("bridge_survivors.png")
pf.plot_residuals(result).savefig("bridge_residuals.png")
