from support.gpu import gpu  # noqa: F401
