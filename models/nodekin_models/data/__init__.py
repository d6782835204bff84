"""Prepares a graph for training: encoded inputs, initial vectors, neighbor sampling and data splits."""
