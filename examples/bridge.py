"""The load test of the Crêt de l'Anneau bridge: 1,024 finite-element runs against 7 sensors.

python examples/bridge.py FOLDER

FOLDER holds the three "(Structural)" workbooks of the MeDIUM tutorial, by Pai, Wang and Smith.
Its published result is five survivors.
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

PARAMETERS = ["dist_param_1", "dist_param_2"]


def sheets(workbook):
    """Each sheet's table, without empty rows, a title above it, or sheets of notes."""
    path = Path(sys.argv[1], f"{workbook}(Structural).xlsx")
    if not path.is_file():
        sys.exit(f"There is no {path}.")
    tables = {}
    for name, cells in pd.read_excel(path, sheet_name=None, header=None, na_filter=False).items():
        cells = cells.mask(cells == "")
        filled = cells.notna().sum(axis=1)
        if (started := (filled > max(filled.max() / 2, 2)).cummax()).any():
            tables[name.strip().lower()] = cells[started & (filled > 0)].dropna(axis=1, how="all")
    if not tables:
        sys.exit(f"{path} holds no table.")
    if len(tables) > 1 and workbook != "Uncertainties":
        sys.exit(f"{path} must hold one table, and has the sheets {list(tables)}.")
    return tables


def with_header(table):
    header = table.iloc[0].astype(str).str.strip().str.lower()
    return table.iloc[1:].set_axis(header.tolist(), axis=1).reset_index(drop=True)


def by_sensor(table, what):
    if table.shape[1] != len(sensors):
        sys.exit(f"There are {table.shape[1]} columns of {what} for {len(sensors)} sensors.")
    return table.set_axis(sensors, axis=1)


def error_law(name, sheet):
    rows = sheet.set_index(sheet["sensor id"].astype(str))
    if sorted(rows.index) != sorted(set(sensors)):
        sys.exit(f"The sheet {name!r} needs one row for each of the sensors {sensors}.")
    rows = rows.loc[sensors]
    kinds = set(rows["type"].str.strip().str.lower())
    numbers = rows[PARAMETERS].apply(pd.to_numeric, errors="coerce").to_numpy(float)
    if pd.isna(numbers).any():
        sys.exit(f"The sheet {name!r} needs two numbers in each row, under {PARAMETERS}.")
    if kinds == {"normal"}:
        return pm.Normal.dist(*numbers.T)
    if kinds == {"uniform"}:  # some rows list the larger bound first
        return pm.Uniform.dist(numbers.min(axis=1), numbers.max(axis=1))
    sys.exit(f"The sheet {name!r} must be all Normal or all Uniform, not {kinds}.")


uncertainties = {name: with_header(table) for name, table in sheets("Uncertainties").items()}
if "measurement" not in uncertainties:
    sys.exit(f"The uncertainties need a Measurement sheet, besides {list(uncertainties)}.")
for name, sheet in uncertainties.items():
    if absent := {"sensor id", "type", *PARAMETERS} - set(sheet):
        sys.exit(f"The sheet {name!r} lacks the columns {sorted(absent)}.")
sensors = uncertainties["measurement"]["sensor id"].astype(str).tolist()
laws = {name: error_law(name, sheet) for name, sheet in uncertainties.items()}
errors = pf.combine_errors(measurement=laws.pop("measurement"), model=list(laws.values()))
falsifier = pf.ErrorSidak(errors, phi=0.95)

# The other workbooks name no sensor, so their columns must be in the order of `sensors`.
[measurements] = sheets("Measurements").values()
measured = by_sensor(measurements, "measurements")
[runs] = map(with_header, sheets("InitialModelSet").values())
if runs.columns[0] != "parameter":
    sys.exit("The model set needs a header of Parameter columns, then Prediction columns.")
predictions = by_sensor(runs.loc[:, runs.columns == "prediction"], "predictions")
parameters = runs.loc[:, runs.columns == "parameter"]
parameters.columns = [f"parameter {number + 1}" for number in range(parameters.shape[1])]

result = pf.falsify(predictions, measured, falsifier, parameters)
print(result.attrs["summary"], pf.survivors(result).to_string(), sep="\n")
print("\nWhich sensors falsify the others:", pf.falsified_by(result).round(2), sep="\n")
validation = pf.leave_one_out(predictions, measured, falsifier)
print("\nEach sensor, predicted without it:", validation.round(1), sep="\n")

pf.plot_survivors(result).savefig("bridge_survivors.png")
pf.plot_residuals(result).savefig("bridge_residuals.png")
