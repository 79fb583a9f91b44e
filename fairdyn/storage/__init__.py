"""The results directory. No other package knows the stored format."""
