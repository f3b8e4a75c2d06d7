"""Recognizes the structure of a stage."""
