"""Discovery of variables that show only through sensors or pixels."""
