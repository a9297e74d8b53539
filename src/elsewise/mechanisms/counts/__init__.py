"""Mechanisms for vectors of counts."""
