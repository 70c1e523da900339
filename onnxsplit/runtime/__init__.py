"""Pipelines, from a manifest."""
