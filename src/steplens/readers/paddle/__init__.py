"""PaddlePaddle's profiler, as JSON and as protobuf."""
