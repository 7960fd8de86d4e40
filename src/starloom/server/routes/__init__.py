"""The HTTP API. Every route checks what its caller may do."""
