"""A layer's link to its group, and its name there."""
