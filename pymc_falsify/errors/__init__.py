"""Error laws: marginal, combined and tabulated."""
