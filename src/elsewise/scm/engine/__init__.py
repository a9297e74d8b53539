"""The one query engine: bind cases to a model, and ask about any worlds."""
