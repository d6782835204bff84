"""Write-ahead logs: the local log in SQLite, and the log that replicas share in PostgreSQL."""
