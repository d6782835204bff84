"""Atomic file replacement, output directory checks, and checksummed files."""
