"""FFT convolution for CPUs."""
