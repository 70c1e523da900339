"""Where a cut may fall: the trunk, articulation points, orderings and partitions."""
