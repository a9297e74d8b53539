"""Data sets, the kinds of their variables, and files."""
