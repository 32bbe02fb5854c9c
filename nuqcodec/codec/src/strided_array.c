/* Copies ranges of strided arrays into contiguous memory, and converts them to float32 tiles. */
#include "strided_array.h"

#include <stdlib.h>

/* The gather is cache-blocked: it copies BLOCK_COLUMNS elements from each of BLOCK_ROWS rows in turn. */
enum {
    BLOCK_ROWS = 64,   /* enough to use every byte of a transposed array's cache lines */
    BLOCK_COLUMNS = 8, /* touches no more lines than one cache set holds */
    PREFETCH_TILES = 4,
};

static const char *get_element_address(const nq_strided_array *array, size_t flat_index) {
    const char *address = array->data;
    for (int axis = array->ndim - 1; axis >= 0; axis--) {
        address += (ptrdiff_t)(flat_index % array->shape[axis]) * array->strides[axis];
        flat_index /= array->shape[axis];
    }
    return address;
}

NQ_INLINE void copy_elements(char *target, const char *source, ptrdiff_t stride, size_t count, int itemsize,
                             bool swap_bytes) {
    for (size_t i = 0; i < count; i++) {
        uint64_t element = 0;
        memcpy(&element, source + (ptrdiff_t)i * stride, itemsize);
        if (swap_bytes) element = __builtin_bswap64(element) >> (64 - 8 * itemsize);
        memcpy(target + i * itemsize, &element, itemsize);
    }
}

NQ_INLINE void gather_elements(const nq_strided_array *array, size_t start, size_t count, char *buffer, int itemsize) {
    const int last_axis = array->ndim - 1;
    const size_t column_count = last_axis < 0 ? 1 : array->shape[last_axis];
    const ptrdiff_t stride = last_axis < 0 ? 0 : array->strides[last_axis];
    const size_t column_step = labs(stride) > 4 * itemsize ? BLOCK_COLUMNS : column_count;
    for (size_t offset = 0; offset < count;) {
        struct {
            const char *source;
            size_t buffer_offset, length;
        } rows[BLOCK_ROWS];
        int row_count = 0;
        size_t max_length = 0;
        for (; row_count < BLOCK_ROWS && offset < count; offset += rows[row_count++].length) {
            rows[row_count].source = get_element_address(array, start + offset);
            rows[row_count].buffer_offset = offset;
            rows[row_count].length = NQ_MIN(column_count - (start + offset) % column_count, count - offset);
            max_length = NQ_MAX(max_length, rows[row_count].length);
        }
        for (size_t column = 0; column < max_length; column += column_step) {
            for (int r = 0; r < row_count; r++) {
                if (column >= rows[r].length) continue;
                char *target = buffer + (rows[r].buffer_offset + column) * itemsize;
                const char *source = rows[r].source + (ptrdiff_t)column * stride;
                size_t length = NQ_MIN(column_step, rows[r].length - column);
                if (column_step == BLOCK_COLUMNS)
                    nq_prefetch(source, (size_t)((2 * BLOCK_COLUMNS + r % BLOCK_COLUMNS) * stride));
                if (array->is_big_endian) copy_elements(target, source, stride, length, itemsize, true);
                else if (stride == itemsize) memcpy(target, source, length * itemsize);
                else if (length == BLOCK_COLUMNS) copy_elements(target, source, stride, BLOCK_COLUMNS, itemsize, false);
                else copy_elements(target, source, stride, length, itemsize, false);
            }
        }
    }
}

bool nq_open_chunk(const nq_strided_array *array, size_t start, size_t count, nq_contiguous_chunk *chunk) {
    const int itemsize = nq_get_itemsize(array->dtype);
    chunk->dtype = array->dtype, chunk->element_count = count, chunk->owned_buffer = NULL;
    if (array->is_contiguous_aligned) {
        chunk->data = array->data + start * itemsize;
        return true;
    }
    if (!(chunk->data = chunk->owned_buffer = malloc(count * itemsize))) return false;
    /* A constant itemsize specializes the inlined loops. */
    if (itemsize == 2) gather_elements(array, start, count, chunk->owned_buffer, 2);
    else if (itemsize == 4) gather_elements(array, start, count, chunk->owned_buffer, 4);
    else gather_elements(array, start, count, chunk->owned_buffer, 8);
    return true;
}

void nq_close_chunk(nq_contiguous_chunk *chunk) { free(chunk->owned_buffer); }

const float *nq_read_tile(const nq_kernels *kernels, nq_contiguous_chunk *chunk, size_t offset) {
    const int itemsize = nq_get_itemsize(chunk->dtype);
    const char *data = chunk->data + offset * itemsize;
    double padded[NQ_TILE];
    if (chunk->element_count - offset < NQ_TILE) {
        memset(padded, 0, NQ_TILE * itemsize);
        data = memcpy(padded, data, (chunk->element_count - offset) * itemsize);
    } else {
        /* Kernels read in bursts, which the hardware prefetcher predicts poorly. */
        for (int line = 0; line < NQ_TILE * itemsize; line += 64)
            nq_prefetch(data, PREFETCH_TILES * NQ_TILE * itemsize + line);
        if (chunk->dtype == NQ_FLOAT32) return (const float *)data;
    }
    float *tile = chunk->tiles[offset / NQ_TILE % 2];
    kernels->convert_to_f32(data, chunk->dtype, tile);
    return tile;
}

const float *nq_read_tile_pair(const nq_kernels *kernels, nq_contiguous_chunk *chunk, size_t offset) {
    const float *first = nq_read_tile(kernels, chunk, offset);
    nq_read_tile(kernels, chunk, offset + NQ_TILE); /* follows the first tile, in the chunk's data or in its buffer */
    return first;
}
