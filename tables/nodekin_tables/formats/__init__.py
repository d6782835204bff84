"""One reader for each file format. Each returns an Arrow table."""
