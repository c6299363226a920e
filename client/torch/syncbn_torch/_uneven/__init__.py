"""Work that differs between ranks: masks, skipped layers and uneven numbers of steps."""
