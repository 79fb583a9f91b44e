"""Findings as sentences, charts, an HTML page and a model card."""
