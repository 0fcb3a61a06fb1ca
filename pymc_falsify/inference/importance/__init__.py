"""Importance sampling, which measures the evidence and gives the draws."""
