"""Opens, serves and maintains a store: a directory with a checkpoint and the log of later writes."""
