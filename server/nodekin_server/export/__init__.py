"""Exports all embeddings to files, to pgvector, or through a Ray cluster."""
