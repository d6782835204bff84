"""Graph structure beyond the direct neighbors of a node: attention sets and structural encodings."""
