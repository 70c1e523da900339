"""A model's data flow, types and shapes."""
