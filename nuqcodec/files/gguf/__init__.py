"""GGUF, the container of ggml and llama.cpp. All fields are little-endian, and a string is a uint64 length and bytes.

    magic "GGUF" | version: uint32 | tensor count: uint64 | key count: uint64
    for each key:    name: string | value type: uint32 | value
    for each tensor: name: string | dimension count: uint32 | dimensions: uint64 each | type ID: uint32 | offset: uint64
    padding to `general.alignment`
    tensor data; offsets count from here

The file lists a tensor's innermost dimension first, so its shape is the reverse of NumPy's.
"""
