"""A model and an explicit request in, an equal model out."""
