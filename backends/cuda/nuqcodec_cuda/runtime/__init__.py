"""CUDA devices, streams, memory, copies and kernel compilation, independent of any weight format."""
