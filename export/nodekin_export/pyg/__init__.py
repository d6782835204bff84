"""Imports a trained PyG model: traces a forward pass, rebuilds the network, and verifies it."""
