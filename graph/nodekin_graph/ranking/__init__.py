"""The second stage of a recommendation: candidates and features from the graph, and their ranking."""
