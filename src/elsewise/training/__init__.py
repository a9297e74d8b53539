"""Gradient descent within a budget, on one process or several."""
