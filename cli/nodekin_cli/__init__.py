"""The `nodekin` command: it parses options, calls the API and prints. Commands defer their imports."""
