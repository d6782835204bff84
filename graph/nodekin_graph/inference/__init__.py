"""Drivers of the embedder for a whole graph, a request subgraph and a batch of small graphs."""
