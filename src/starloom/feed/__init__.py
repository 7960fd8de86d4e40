"""The feed engine: sharded embedding tables beside a replicated dense model.

Shapes are suffixed to names where it helps: B rows of a batch, F features, L places in a
sequence, D numbers in an embedding, U distinct keys.
"""
