"""Metrics, baselines and significance tests for out-of-sample predictions."""
