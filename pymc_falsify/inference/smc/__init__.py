"""Sequential Monte Carlo: tempering a population from the prior to the target."""
