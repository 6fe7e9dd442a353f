"""`gather`, `race` and the two maps: each is a joiner and a body for one scope."""
