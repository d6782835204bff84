"""Reads CSV and other delimited text, and detects its dialect, header and footer."""
