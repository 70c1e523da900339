"""What both wings know of a model: its files, its graph, its roles and what may run in pieces."""
