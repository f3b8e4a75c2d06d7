"""CPU schedules that do not use the GEMM core."""
