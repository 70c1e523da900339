"""Planning: from a goal to the chosen cuts, with the rewrite loop and the timing loop."""
