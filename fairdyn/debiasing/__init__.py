"""Interventions on trained checkpoints, and training-time methods."""
