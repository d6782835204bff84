"""Fits the ranker that orders the candidates of a recommendation."""
