"""The C library, and the extension that makes a layer's calls of it."""
