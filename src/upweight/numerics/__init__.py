"""Vectorised weighted moments and linear solvers.

Moments are updated by a merge, and solved by an LDLᵀ factorisation. Means are stored relative to
the latest row, so features near 1e9 stay exact. A column is dropped when earlier ones explain all
but 1e-10 of its variance.

Eight half-lives share each SIMD instruction, and two such blocks run on separate threads. The
indicators of the first categorical feature to reach 32 categories are eliminated by a Schur
complement, so their cost is linear in the categories instead of cubic.
"""
