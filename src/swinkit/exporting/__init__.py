"""From a model to a checked ONNX graph. Importing a module here needs the `export` extra."""
