"""The ways to run a Call. _layers/route.py chooses among them."""
