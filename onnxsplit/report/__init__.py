"""Plans and inspections as people and programs read them: numbers, tables and pictures."""
