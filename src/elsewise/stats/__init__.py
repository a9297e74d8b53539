"""Numerical tools that know nothing of causal models, each written once."""
