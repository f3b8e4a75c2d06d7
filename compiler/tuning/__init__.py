"""Measures the cost model's candidates and stores the results as tuning records.

`session` is the entry point. `search` finds the workloads and selects candidates, `measurement` builds and runs
benchmark programs for them, and `records` stores the results for later compilations.
"""
