"""The server: the catalog, its HTTP API and the controller."""
