"""The passes that only the CPU back end runs."""
