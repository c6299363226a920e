"""Groups of ranks: how they meet, choose their daemons and end."""
