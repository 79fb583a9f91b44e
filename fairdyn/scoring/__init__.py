"""Scoring on one machine. Needs only torch, transformers, accelerate, safetensors and NumPy."""
