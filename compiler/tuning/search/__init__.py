"""Chooses the candidates to measure."""
