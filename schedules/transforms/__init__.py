"""Rewrites a stage as other stages, for any target."""
