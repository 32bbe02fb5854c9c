"""Reads and writes GGUF string arrays, which hold whole vocabularies. Invalid UTF-8 round-trips as lone surrogates."""

cimport cython
from cpython.unicode cimport PyUnicode_AsEncodedString, PyUnicode_DecodeUTF8
from libc.stdint cimport uint64_t
from libc.string cimport memcpy

cdef extern from "Python.h":
    object PyByteArray_FromStringAndSize(const char *, Py_ssize_t)
    int PyByteArray_Resize(object, Py_ssize_t) except -1
    char *PyByteArray_AS_STRING(object)


@cython.boundscheck(False)
def read_strings(const unsigned char[::1] data not None, size_t position, size_t count, bint decode):
    cdef size_t size = data.shape[0]
    cdef uint64_t length
    cdef list strings = []
    for _ in range(count):
        if position > size or size - position < 8:
            return strings, position + 8
        memcpy(&length, &data[position], 8)
        position += 8
        if length > size - position:
            return strings, <object>position + <object>length
        if decode:
            strings.append(PyUnicode_DecodeUTF8(<const char *>&data[0] + position, length, "surrogateescape"))
        position += length
    return strings, position


def pack_strings(strings):
    cdef bytes encoded
    cdef uint64_t length
    cdef size_t size = 0
    packed = PyByteArray_FromStringAndSize(NULL, 0)
    for string in strings:
        encoded = PyUnicode_AsEncodedString(string, "utf-8", "surrogateescape")
        length = len(encoded)
        PyByteArray_Resize(packed, size + 8 + length)
        memcpy(PyByteArray_AS_STRING(packed) + size, &length, 8)
        memcpy(PyByteArray_AS_STRING(packed) + size + 8, <const char *>encoded, length)
        size += 8 + length
    return packed
