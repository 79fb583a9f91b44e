"""Benchmarks: from data to requests, and from scores to per-item measures."""
