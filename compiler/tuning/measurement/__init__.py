"""Builds benchmark programs, runs them on a machine and reads their results."""
