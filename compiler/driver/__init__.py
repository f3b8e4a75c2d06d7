"""The pipeline from a graph to a `Module`, its back ends and its cache."""
