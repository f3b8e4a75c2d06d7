"""What a compiled `Module` needs at run time. It imports neither TVM nor ONNX."""
