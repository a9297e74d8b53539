"""Mechanisms for single values."""
