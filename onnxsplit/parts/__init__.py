"""Building, writing, merging and exporting parts, and their manifest."""
