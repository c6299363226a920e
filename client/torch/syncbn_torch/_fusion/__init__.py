"""Fuses a norm with its addition and activation. It is imported only if that is asked for."""
