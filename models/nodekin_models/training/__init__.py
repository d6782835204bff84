"""Trains a network on a graph: the epoch loop, its checkpoints and the tasks."""
