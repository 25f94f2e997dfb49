"""Write an encoder, or the pipeline around one, as ONNX."""
