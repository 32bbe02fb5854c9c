/* Reads an array of any float dtype, strides and byte order as float32 tiles of NQ_TILE elements, in C order. */
#ifndef NUQCODEC_STRIDED_ARRAY_H
#define NUQCODEC_STRIDED_ARRAY_H

#include "kernels.h"

typedef struct {
    const char *data;
    nq_dtype dtype;
    bool is_big_endian;
    bool is_contiguous_aligned; /* and little-endian, so that it can be read without a copy */
    int ndim;
    const ptrdiff_t *shape, *strides; /* strides are in bytes */
} nq_strided_array;

/* A range of an array's elements, in contiguous, aligned, little-endian memory. */
typedef struct {
    const char *data;
    nq_dtype dtype;
    size_t element_count;
    void *owned_buffer;                 /* null if `data` points into the array */
    float tiles[2][NQ_TILE] NQ_ALIGNED; /* the results of nq_read_tile that need converting or padding */
} nq_contiguous_chunk;

/* Initializes `chunk` with elements [start, start + count) of the flattened `array`, and copies them unless the array
 * is contiguous and aligned. Returns false if that copy cannot be allocated. */
bool nq_open_chunk(const nq_strided_array *array, size_t start, size_t count, nq_contiguous_chunk *chunk);
void nq_close_chunk(nq_contiguous_chunk *chunk);

/* Returns the tile that starts at element `offset` of `chunk`, padded with zeros. It is valid until the next call. */
const float *nq_read_tile(const nq_kernels *kernels, nq_contiguous_chunk *chunk, size_t offset);
/* As nq_read_tile, for two whole consecutive tiles. `offset` is a multiple of 2 * NQ_TILE. */
const float *nq_read_tile_pair(const nq_kernels *kernels, nq_contiguous_chunk *chunk, size_t offset);

#endif
