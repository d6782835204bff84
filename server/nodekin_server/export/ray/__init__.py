"""Embeds a graph in partitions on a Ray cluster, and writes one Parquet file for each partition."""
