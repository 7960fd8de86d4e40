"""Stores, file formats and checkpoints."""
