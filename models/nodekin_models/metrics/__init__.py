"""Ranking, classification and event-prediction metrics, and the model scores that they measure."""
