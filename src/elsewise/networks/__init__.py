"""The networks that mechanisms are made of."""
