"""Builds write requests from pandas, Polars and Arrow tables, without importing those libraries."""
