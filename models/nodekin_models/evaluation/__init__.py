"""Evaluates a model and the baselines on nodes and edges that were not in the training data."""
