"""Checkpoints: immutable directories that each hold one state of a store."""
