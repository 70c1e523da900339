"""Where a cut may fall: the trunk, articulation points, schedules and partitions."""
