"""A model and an explicit rewrite in, an equal model out."""
