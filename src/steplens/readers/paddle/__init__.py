"""The readers for PaddlePaddle's profiler, which writes JSON or protobuf."""
