"""Rewrites: changes to a model's nodes and weights that keep what it computes."""
