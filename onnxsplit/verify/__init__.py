"""Verifying that a folder of parts holds the same model, and gives the same outputs."""
