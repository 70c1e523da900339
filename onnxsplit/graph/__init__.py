"""Data flow, order, boundary types, articulation points and partitions."""
