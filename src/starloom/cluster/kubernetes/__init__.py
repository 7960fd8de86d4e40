"""The backend that runs workers in pods."""
