"""A short training run with a planted bias, swept through the ordinary path."""
