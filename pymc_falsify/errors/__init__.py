"""Error laws: marginal, correlated, combined and dependent on the prediction."""
