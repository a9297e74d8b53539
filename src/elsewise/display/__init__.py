"""Plots and pages of plain data. Models and results call these; nothing here knows them."""
