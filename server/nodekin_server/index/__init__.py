"""Top-k search over the nodes of one type: FAISS generates candidates, and the live embeddings rank them."""
