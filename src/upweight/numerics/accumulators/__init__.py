"""Weighted moments through time, under each kind of decay."""
