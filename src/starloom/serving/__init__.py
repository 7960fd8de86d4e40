"""Scoring requests as they come, over HTTP or from Kafka, and exporting a model for use elsewhere."""
