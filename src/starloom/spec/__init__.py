"""The schemas that the parts of Starloom agree on. Nothing here imports a heavy library."""
