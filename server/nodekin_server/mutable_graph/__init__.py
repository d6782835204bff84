"""The in-memory graph that writes modify: ids, raw column values and neighbor lists."""
