/* Converts W[N, K] between row-major blocks and panels of eight rows (int8/panel.h), on the codec's thread pool. */
#include "matmul.h"
#include "padding.h"

enum { MIN_TASK_BYTES = 1 << 17 };

typedef struct {
    nq_repack_function repack;
    uint8_t *rows, *panels;
    size_t row_bytes, blocks_per_row, panel_count, panels_per_task;
} repack_job;

static void run_repack_task(void *context, size_t task_index) {
    const repack_job *job = context;
    for (size_t panel = task_index * job->panels_per_task;
         panel < NQ_MIN((task_index + 1) * job->panels_per_task, job->panel_count); panel++) {
        const size_t offset = panel * NQ_PANEL_ROWS * job->row_bytes;
        job->repack(job->rows + offset, job->row_bytes, job->blocks_per_row, job->panels + offset);
    }
}

void nq_repack_panels(const nq_host *host, const nq_matmul_kernels *kernels, int format_index, bool to_row_major,
                      const uint8_t *source, uint8_t *target, size_t panel_count, size_t row_bytes) {
    const nq_format_kernels *format_kernels = kernels->formats + format_index;
    /* One task per thread: two threads that fault in the same new huge page would both stall on it. */
    repack_job job = {
        .repack = to_row_major ? format_kernels->panel_to_rows : format_kernels->rows_to_panel,
        .rows = to_row_major ? target : (uint8_t *)source,
        .panels = to_row_major ? (uint8_t *)source : target,
        .row_bytes = row_bytes,
        .blocks_per_row = row_bytes / host->format(format_index)->block_bytes,
        .panel_count = panel_count,
        .panels_per_task = NQ_MAX(nq_divide_round_up(panel_count, host->threads()),
                                  nq_divide_round_up(MIN_TASK_BYTES, NQ_PANEL_ROWS * row_bytes)),
    };
    host->parallel_for(run_repack_task, &job, nq_divide_round_up(panel_count, job.panels_per_task));
}
