// The matmul for many tokens. Each lane is a token, so the weights are decoded as they lie, and only broadcast.
//
// A BLAS would serve on dequantized tiles, but its bits depend on the number of threads.
#pragma once

#include "decode.h"

// A task's sums and a chunk of its inputs stay in the second cache.
enum { GEMM_TASK_ROWS = 96, TASK_TOKENS = 256 };

INLINE int64_t padded_length(const Plan *plan) { return ceil_div(plan->length, 16) * 16; }

// Each 16 tokens are a matrix of [length, 16].
static TARGET void transpose_task(const Job *job, int64_t group) {
  const Plan *plan = &job->plan;
  int64_t padded = padded_length(plan);
  for (int64_t first = 0; first < padded; first += CHUNK) {
    float rows[16][CHUNK], *restrict out = job->inputs + (group * padded + first) * 16;
    int64_t count = least(CHUNK, padded - first);
    for (int64_t t = 0; t < 16; t++) {
      const char *row = job->dense + least(group * 16 + t, plan->tokens - 1) * plan->dense_stride;
      widen(plan, row, first, least(count, plan->length - first), count, rows[t]);
    }
    for (int64_t i = 0; i < count; i++)
      for (int t = 0; t < 16; t++) out[i * 16 + t] = rows[t][i];
  }
}

// Adds a panel of weights times `vectors` groups of tokens, which lie `apart`, to sums of [groups, task rows, 16].
INLINE void multiply_panel(int vectors, float panel[][CHUNK], int64_t count, const float *inputs, int64_t apart,
                           float *sums) {
  Vector running[PANEL_ROWS][PANEL_VECTORS];
#pragma GCC unroll 12
  for (int r = 0; r < PANEL_ROWS; r++)
    for (int v = 0; v < vectors; v++) running[r][v] = splat(0);
  for (int64_t i = 0; i < count; i++) {
    Vector x[PANEL_VECTORS];
    for (int v = 0; v < vectors; v++) x[v] = load(inputs + v * apart + i * 16);
#pragma GCC unroll 12
    for (int r = 0; r < PANEL_ROWS; r++)
      for (int v = 0; v < vectors; v++) running[r][v] = multiply_add(splat(panel[r][i]), x[v], running[r][v]);
  }
  // Each chunk is summed by itself first, which keeps the error of a long row small.
#pragma GCC unroll 12
  for (int r = 0; r < PANEL_ROWS; r++)
    for (int v = 0; v < vectors; v++) {
      float *sum = sums + (v * GEMM_TASK_ROWS + r) * 16;
      store(sum, multiply_add(running[r][v], splat(1), load(sum)));
    }
}

static TARGET void prefetch_chunk(const Job *job, int64_t row, int64_t first) {
  int64_t bits = bits_of(job->plan.element);
  uintptr_t codes = (uintptr_t)job->data + (uintptr_t)(row * job->plan.data_stride + first * bits / 8);
  for (int64_t byte = 0; byte < CHUNK * bits / 8; byte += 64)
    __builtin_prefetch((const void *)(codes + (uintptr_t)byte), 0, 2);
}

static TARGET void gemm_task(const Job *job, int64_t index) {
  const Plan *plan = &job->plan;
  // Tasks that read the same inputs are neighbours.
  int64_t across = ceil_div(plan->rows, job->task_rows), padded = padded_length(plan);
  int64_t first_row = index % across * job->task_rows, rows = least(job->task_rows, plan->rows - first_row);
  int64_t first_token = index / across * TASK_TOKENS, tokens = least(TASK_TOKENS, plan->tokens - first_token);
  int64_t groups = ceil_div(tokens, 16);
  _Alignas(64) float sums[TASK_TOKENS / 16][GEMM_TASK_ROWS][16], panel[PANEL_ROWS][CHUNK];
  memset(sums, 0, (size_t)groups * sizeof sums[0]);
  for (int64_t first = 0; first < padded; first += CHUNK) {
    int64_t count = least(CHUNK, padded - first);
    for (int64_t at = 0; at < rows; at += PANEL_ROWS) {
      for (int64_t r = 0; r < PANEL_ROWS; r++) {
        int64_t row = first_row + least(at + r, rows - 1), is_last = first + CHUNK >= padded;
        prefetch_chunk(job, is_last ? row + rows : row, is_last ? 0 : first + CHUNK);
        decode_exactly(job, row, first, count, panel[r]);
      }
      for (int64_t group = 0; group < groups; group += PANEL_VECTORS) {
        const float *inputs = job->inputs + ((first_token / 16 + group) * padded + first) * 16;
        if (group + PANEL_VECTORS <= groups)
          multiply_panel(PANEL_VECTORS, panel, count, inputs, padded * 16, sums[group][at]);
        else
          multiply_panel(1, panel, count, inputs, padded * 16, sums[group][at]);
      }
    }
  }
  for (int64_t token = 0; token < tokens; token++) {
    float own[GEMM_TASK_ROWS];
    for (int64_t r = 0; r < rows; r++) own[r] = sums[token / 16][r][token % 16];
    finish(job, first_token + token, first_row, rows, own);
  }
}

static TARGET int gemm(Job *job) {
  const Plan *plan = &job->plan;
  int64_t groups = ceil_div(plan->tokens, 16);
  if (!(job->inputs = allocate_floats(groups * padded_length(plan) * 16))) return OUT_OF_MEMORY;
  mx_for_each(job, transpose_task, groups);
  job->task_rows = rows_for_a_task(plan->rows, GEMM_TASK_ROWS, job->threads);
  mx_for_each(job, gemm_task, ceil_div(plan->rows, job->task_rows) * ceil_div(plan->tokens, TASK_TOKENS));
  free(job->inputs);
  return DONE;
}
