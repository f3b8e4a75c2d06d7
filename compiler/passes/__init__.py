"""Graph-to-graph passes. `cpu.pipeline` and `cuda.pipeline` list them in order, and `manager` runs them."""
