"""Lowers one stage to kernels. Schedules depend on a stage's structure, never on its source operator."""
