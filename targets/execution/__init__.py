"""Runs a library: in this process, under QEMU or over SSH."""
