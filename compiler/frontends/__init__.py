"""Reads models and tensor expressions into graphs of stages."""

from stridec.frontends.camera import Camera

__all__ = ["Camera"]
