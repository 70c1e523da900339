"""The checker: contents, outputs, tolerances and the verdict."""
