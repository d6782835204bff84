"""Normalizes the notation and the Arrow type of a whole column, before its values are parsed."""
