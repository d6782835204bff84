"""Stores, their indexes, batch export, and the gRPC server. This package does not import torch."""
