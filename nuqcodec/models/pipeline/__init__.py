"""Reads a model, converts its tensors to the selected types, and writes the output."""
