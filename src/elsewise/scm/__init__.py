"""Structural causal models: fitting, abduction, intervention, prediction."""
