"""Validate a table, and encode its times, features and target."""
