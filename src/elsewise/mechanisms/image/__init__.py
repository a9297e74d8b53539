"""Mechanisms for vectors and images."""
