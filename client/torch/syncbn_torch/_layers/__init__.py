"""How a layer gets a link, and how a call of it becomes a Call."""
