"""The commands. Typer derives the options from each function's signature, and the help from its docstring."""
