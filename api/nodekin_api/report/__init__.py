"""The HTML report of a model: its samples, its charts and the function that writes it."""
