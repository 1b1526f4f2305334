"""Implementations of `OnlineModel`."""
