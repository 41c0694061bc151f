"""`spurious check`: where an evaluation falls among reference sources."""
