"""The search for modes: local optimisation from many starts."""
