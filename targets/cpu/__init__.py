"""CPU descriptions, code generation and linking."""
