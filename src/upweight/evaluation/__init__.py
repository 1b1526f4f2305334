"""Backtests and holdout tests, their scores and their verdict."""
