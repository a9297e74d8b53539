"""The demos: each makes its own data, fits, and writes a model and one page."""
