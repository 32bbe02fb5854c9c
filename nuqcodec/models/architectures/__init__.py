"""Translates between transformers' checkpoints and the names, layouts and metadata that llama.cpp and gemma.cpp load.

Each model family has one table in `families/`, which is read in both directions: to export a checkpoint, and to load a
GGUF file into transformers. An export is a lazy view of the checkpoint, so it is planned and written like any file.
"""
