"""Converts the arguments of a call to the fields of its request messages."""
