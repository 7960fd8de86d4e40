"""Deciding which jobs run, and the backends that run them."""
