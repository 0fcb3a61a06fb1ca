"""Proposal densities, fitted to particles."""
