"""The task `link`: trains a model to recommend neighbors for unseen nodes."""
