"""Posteriors over causal graphs."""
