"""The `bundle.json` format: an ONNX or ESP-DL graph with an adapter for each port."""
