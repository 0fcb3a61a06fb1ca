"""What inference knows of a PyMC model: its terms, its parameter space, and batched graphs."""
