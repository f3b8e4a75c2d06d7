"""Schedules for every CPU, parameterized only by the target description."""
