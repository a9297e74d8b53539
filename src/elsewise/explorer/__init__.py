"""The interactive explorer: a local page over one model and its cases."""
