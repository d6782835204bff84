"""Graphs, feature encoding, model directories and layer-by-layer inference. It does not import torch."""
