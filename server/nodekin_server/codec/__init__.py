"""Converts protobuf requests to validated `commands`, and results to protobuf replies."""
