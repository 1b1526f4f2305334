"""Checks that turn scores into findings. Each is one module, listed in `registry`."""
