"""Event histories, and the memory and embeddings that a temporal model computes from them."""
