"""Wrappers for the libraries and programs that nuqcodec is compared with."""
