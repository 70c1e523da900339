"""Verification and pipelines, from a manifest."""
