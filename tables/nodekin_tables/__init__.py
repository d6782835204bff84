"""Reads node and edge tables, from files or DataFrames, into a Graph."""
