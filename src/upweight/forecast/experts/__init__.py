"""Series experts: per-series models whose outputs are the features of the global regression.

Write a `@stored` class with the `SeriesExpert` protocol in `forecast/experts/`, and list it in
`SERIES_EXPERTS` in `registry.py`. `tests/forecast/test_series_experts.py` has an example.
"""
