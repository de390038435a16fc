"""ESP-DL's int8 model files, read and converted to ONNX."""
