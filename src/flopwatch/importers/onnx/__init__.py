"""Makes a report of an ONNX file. Needs the `onnx` package and no torch; importing this package needs neither."""
