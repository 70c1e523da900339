"""Exporting parts for deployment, with one module for each target."""
