"""Converts the raw values of a table or a request to a model's input rows."""
