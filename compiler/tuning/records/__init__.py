"""Stores measurements, and finds those that apply to a problem."""
