"""The `starloom` command."""
