"""Data sets, and the kinds of their variables."""
