"""Causal graphs: their text and their order."""
