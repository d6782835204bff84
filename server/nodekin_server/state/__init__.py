"""The in-memory state of a store, and the background threads that keep it up to date."""
