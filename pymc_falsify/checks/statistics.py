"""Tests of a fit's residuals. Each allows for the directions that fitting has removed.

Time, or the order of the sensors, runs down the rows. Each column is tested, and so are all the
columns together.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from pymc_falsify.checks.fitted import Fit
from pymc_falsify.checks.tails import chi_square_tails
from pymc_falsify.graph.contracts import Array

#: The chance that a right model fails any test of any term.
LEVEL = 0.025
MAX_LAG = 10
#: The delays of the input, in rows, that the residuals are regressed on.
INPUT_LAGS = (0, 1, 2, 4, 8, 16, 32)
#: With less freedom than this left, a residual or a sum of them is all fit, and tells nothing.
LEAST_FREEDOM = 1e-3

SUGGESTIONS = {
    "bias": "The residuals lean to one side. Add an offset to the model, or a shared source to "
    "the errors.",
    "scale": "The residuals are larger than stated. Widen the errors or improve the model.",
    "small": "The residuals are smaller than stated. Narrow the errors, or let sigma be free.",
    "outlier": "A residual is far beyond its law, at index {where}. Check that measurement, or "
    "use a heavy-tailed law such as StudentT.",
    "autocorrelation": "Whitened residuals {where} apart are correlated. The model misses some "
    "structure, or the errors need pf.autoregressive, with more coefficients if they have it.",
    "input": "The residuals follow the input. The model misses part of the response to it, which "
    "no error law mends.",
}

#: A p-value, and what it suggests if it is small.
type Outcome = tuple[float, str]


def check_all(fits: Mapping[str, Fit], survives: bool = True) -> list[dict[str, Any]]:
    """A row per term and test. The p-values allow for all the others, by Bonferroni's bound."""
    rows = []
    for term, fit in fits.items():
        outcomes = Tests(fit).outcomes()
        for test, (p_value, suggestion) in outcomes.items():
            # Half of the level goes to outliers, since it is shared again among the measurements.
            share = 0.5 if test == "outlier" else 0.5 / (len(outcomes) - 1)
            p_value = min(1.0, float(p_value) * len(fits) / share)
            passed = p_value >= LEVEL
            row = {"term": term, "test": test, "p_value": p_value, "passed": passed}
            rows.append({**row, "suggestion": "" if passed else suggestion})
    if not survives and all(row["passed"] for row in rows):
        # The fit that passes then lies outside the class, so judge the closest one inside it.
        return check_all({t: replace(f, directions=f.directions[:0]) for t, f in fits.items()})
    return rows


class Tests:
    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        shape = (*(fit.scores.shape or (1,))[:1], -1)
        residuals = fit.residuals.reshape(shape)
        self._present = ~np.isnan(residuals)
        self._residuals = np.nan_to_num(residuals)
        self._directions = fit.directions.reshape(len(fit.directions), *residuals.shape)
        #: The variance that each residual has left.
        self._freedom = (self._present - np.square(self._directions).sum(axis=0)).clip(0)
        self._squares = np.square(self._residuals).sum(axis=0)
        variance = self._squares / self._freedom.sum(axis=0).clip(LEAST_FREEDOM)
        # Patterns are judged against the residuals' own size, but not against less than a bound.
        self._unit = np.sqrt(variance.clip(1 if fit.bounded else 1e-12))
        self._relative_variance = variance / self._unit**2

    def outcomes(self) -> dict[str, Outcome]:
        tests = {"bias": self.bias, "scale": self.scale, "outlier": self.outlier}
        tests["autocorrelation"] = self.autocorrelation
        if not self._fit.has_size:
            del tests["scale"]
        if self._fit.signal is not None:
            tests["input"] = self.input
        return {name: test() for name, test in tests.items()}

    def bias(self) -> Outcome:
        sums = _with_total((self._residuals / self._unit).sum(axis=0))
        fitted = np.square(_with_total(self._directions.sum(axis=1))).sum(axis=0)
        variance = _with_total(self._present.sum(axis=0)) - fitted
        return _normal_test(sums, variance)[0], SUGGESTIONS["bias"]

    def scale(self) -> Outcome:
        squares, freedom = _with_total(self._squares), _with_total(self._freedom.sum(axis=0))
        squares, freedom = squares[freedom > 0.5], freedom[freedom > 0.5]
        small, large = map(_any, chi_square_tails(freedom, squares))
        if self._fit.bounded:
            return large, SUGGESTIONS["scale"]
        return 2 * min(large, small), SUGGESTIONS["scale" if large < small else "small"]

    def outlier(self) -> Outcome:
        p_value, worst = _normal_test(self._residuals, self._freedom)
        if not self._fit.size_is_stated:
            from scipy.special import stdtr

            # An outlier inflates a fitted sigma, so each is judged against all the others.
            usable = self._freedom > LEAST_FREEDOM
            others = self._freedom.sum() - 1
            squares = self._residuals[usable] ** 2 / self._freedom[usable]
            variance = (self._squares.sum() - squares).clip(1e-12) / max(others, 1)
            tails = 2 * stdtr(max(others, 1), -np.sqrt(squares / variance))
            p_value = _any(tails) if others >= 1 else 1
        where = [int(i) for i in np.unravel_index(worst, self._fit.scores.shape)]
        return p_value, SUGGESTIONS["outlier"].format(where=where)

    def autocorrelation(self) -> Outcome:
        scaled, basis, present = self._residuals / self._unit, self._directions, self._present
        lags = range(1, min(MAX_LAG, max(len(scaled) // 5, 1)) + 1)
        # Fitting alone makes neighbours' residuals correlate negatively, which is added back.
        products = [
            (scaled[lag:] * scaled[:-lag]).sum(axis=0)
            + self._relative_variance * (basis[:, lag:] * basis[:, :-lag]).sum(axis=(0, 1))
            for lag in lags
        ]
        pairs = [(present[lag:] & present[:-lag]).sum(axis=0) for lag in lags]
        sums, variance = _with_total(np.array(products)), _with_total(np.array(pairs))
        p_value, worst = _normal_test(sums, variance)
        return p_value, SUGGESTIONS["autocorrelation"].format(where=lags[worst // sums.shape[1]])

    def input(self) -> Outcome:
        """A regression of each column on the input's recent values, and on its square."""
        assert self._fit.signal is not None
        signal = self._fit.signal - self._fit.signal.mean(axis=0)
        lags = [lag for lag in INPUT_LAGS if lag <= len(signal) // 10]
        delayed = [np.pad(signal, [(lag, 0), (0, 0)], "edge")[: len(signal)] for lag in lags]
        regressors = np.hstack([*delayed, signal**2 - np.square(signal).mean(axis=0)])
        regressors /= np.linalg.norm(regressors, axis=0).clip(1e-300)
        tails = []
        for column, unit in enumerate(self._unit):
            own = regressors * self._present[:, [column]]
            fitted = self._directions[..., column] @ own
            variances, axes = np.linalg.eigh(own.T @ own - fitted.T @ fitted)
            sums = self._residuals[:, column] @ own @ axes / unit
            if (usable := variances > 1e-6).any():
                squares = (sums[usable] ** 2 / variances[usable]).sum()
                tails.append(chi_square_tails(usable.sum(), squares)[1])
        return _any(np.array(tails)), SUGGESTIONS["input"]


def _with_total(values: Array) -> Array:
    """Along the last axis: each column's value, then their sum if there are several."""
    if values.shape[-1] == 1:
        return values
    return np.concatenate([values, values.sum(axis=-1, keepdims=True)], axis=-1)


def _any(p_values: Array) -> float:
    """The p-value of the smallest of these, by Bonferroni's bound."""
    return min(1.0, p_values.min() * p_values.size) if p_values.size else 1.0


def _normal_test(values: Array, variance: Array) -> tuple[float, int]:
    """The p-value of the most extreme of these normal values of mean 0, and its flat index."""
    usable = variance > LEAST_FREEDOM
    sizes = np.where(usable, np.abs(values) / np.sqrt(variance.clip(LEAST_FREEDOM)), 0)
    p_value = usable.sum() * math.erfc(sizes.max() / math.sqrt(2)) if usable.any() else 1.0
    return min(1.0, p_value), int(sizes.argmax())
