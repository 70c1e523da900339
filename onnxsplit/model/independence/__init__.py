"""Showing from a model's graph that its rows or tokens may run in pieces."""
