"""The public calls, a file for each. Here the two wings meet: see `timer` and `opening`."""
