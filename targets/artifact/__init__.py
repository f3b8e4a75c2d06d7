"""Compilation artifacts: the program, its manifest and the export directory."""
