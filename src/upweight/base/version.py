"""The release number, in the lowest layer so that every package may import it."""

__version__ = "0.2.0"
