"""From optimized stages to kernels and addresses."""
