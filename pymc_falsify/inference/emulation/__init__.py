"""Emulation: a loop around the sampler that fits, samples and chooses the next runs."""
