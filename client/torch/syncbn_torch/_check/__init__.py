"""`check`: whether the layers are right on the user's own step, and what they cost and change."""
