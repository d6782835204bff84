"""The tables of `nodekin dump`, which hold a store's graph exactly."""
