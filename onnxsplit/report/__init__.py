"""Presenting plans, inspections and comparisons as numbers, tables and pictures."""
