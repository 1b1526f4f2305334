"""The sets of experts that an ensemble combines."""
