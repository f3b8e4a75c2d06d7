"""The transforms of the fast convolution algorithms."""
