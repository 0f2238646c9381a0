// The matmul for a few tokens. Weights go from memory to registers, and each lane sums every 16th column.
#pragma once

#include "decode.h"

enum { MOST_GEMV_TOKENS = 8, MOST_TILE_ROWS = 4, GEMV_TASK_ROWS = 240 };

INLINE int64_t tile_tokens(const Plan *plan) { return plan->tokens <= 2 ? plan->tokens : plan->tokens <= 4 ? 4 : 8; }

// The tokens take turns, 16 columns each, so that the input is read as one stream.
INLINE float *inputs_at(const Job *job, int64_t tokens, int64_t vector, int64_t token) {
  return job->inputs + (vector * tokens + token) * 16;
}

static TARGET float exact_sum(const Job *job, int64_t row, int64_t token) {
  int64_t padded = ceil_div(job->plan.length, 16) * 16, tokens = tile_tokens(&job->plan);
  float values[CHUNK];
  Sum sum = empty_sum();
  for (int64_t first = 0; first < padded; first += CHUNK) {
    int64_t count = least(CHUNK, padded - first);
    decode_exactly(job, row, first, count, values);
    for (int64_t i = 0; i < count; i += 16) {
      Vector weights = to_decoded_order(job->plan.element, load(values + i));
      sum = add_products(sum, weights, load(inputs_at(job, tokens, (first + i) / 16, token)));
    }
  }
  return total(sum);
}

// Each `span` Vectors of a row are known to share a scale.
INLINE void sum_rows(int element, int tokens, int span, const Job *job, int64_t first, int64_t count,
                     float sums[][GEMV_TASK_ROWS]) {
  const Plan *plan = &job->plan;
  const Tables *tables = job->tables;
  const int rows = (int)least(MOST_TILE_ROWS, SUMS / tokens), bytes = 2 * bits_of(element);
  const int shift = block_shift(plan), to_float16 = rounds_to_float16(job);
  const int64_t vectors = ceil_div(plan->length, 16);
  for (int64_t at = 0; at < count; at += rows) {
    const uint8_t *codes[MOST_TILE_ROWS], *scales[MOST_TILE_ROWS];
    Sum running[MOST_TILE_ROWS][MOST_GEMV_TOKENS];
    for (int r = 0; r < rows; r++) {
      int64_t row = first + least(at + r, count - 1);
      codes[r] = job->data + row * plan->data_stride, scales[r] = job->scale + row * plan->scale_stride;
      for (int t = 0; t < tokens; t++) running[r][t] = empty_sum();
    }
    // The processor's own prefetching starts anew with each row. A tile's rows adjoin, so one stream covers the next.
    uintptr_t next_codes = (uintptr_t)codes[0] + (uintptr_t)(rows * plan->data_stride);
    uintptr_t next_scales = (uintptr_t)scales[0] + (uintptr_t)(rows * plan->scale_stride);
    for (int64_t v = 0; v < vectors; v += span) {
      for (int byte = 0; byte < span * rows * bytes; byte += 64)
        __builtin_prefetch((const void *)(next_codes + (uintptr_t)(v * rows * bytes + byte)));
      __builtin_prefetch((const void *)(next_scales + (uintptr_t)((v >> shift) * rows)));
#pragma GCC unroll 4
      for (int r = 0; r < rows; r++) {
        uint8_t scale = scales[r][v >> shift];
#pragma GCC unroll 2
        for (int s = 0; s < span; s++) {
          Vector values = decode(element, tables, codes[r] + v * bytes, scale, span, s, to_float16);
#pragma GCC unroll 8
          for (int t = 0; t < tokens; t++)
            running[r][t] = add_products(running[r][t], values, load(inputs_at(job, tokens, v + s, t)));
        }
      }
    }
#pragma GCC unroll 4
    for (int r = 0; r < rows; r++)
#pragma GCC unroll 8
      for (int t = 0; t < tokens; t++) sums[t][at + r] = total(running[r][t]);
  }
}

INLINE void sum_rows_of(int element, const Job *job, int64_t first, int64_t count, float sums[][GEMV_TASK_ROWS]) {
  switch (tile_tokens(&job->plan)) {
    case 1:
      if (job->plan.block_size > 16)
        sum_rows(element, 1, 2, job, first, count, sums);
      else
        sum_rows(element, 1, 1, job, first, count, sums);
      break;
    case 2:
      sum_rows(element, 2, 1, job, first, count, sums);
      break;
    case 4:
      sum_rows(element, 4, 1, job, first, count, sums);
      break;
    default:
      sum_rows(element, 8, 1, job, first, count, sums);
  }
}

static TARGET void gemv_task(const Job *job, int64_t index) {
  int64_t first = index * job->task_rows, count = least(job->task_rows, job->plan.rows - first);
  float sums[MOST_GEMV_TOKENS][GEMV_TASK_ROWS];
  WITH_ELEMENT(job->plan.element, sum_rows_of, job, first, count, sums);
  for (int64_t token = 0; token < job->plan.tokens; token++) {
    for (int64_t i = 0; i < count; i++)
      if (!is_finite(sums[token][i])) sums[token][i] = exact_sum(job, first + i, token);
    finish(job, token, first, count, sums[token]);
  }
}

static TARGET int gemv(Job *job) {
  const Plan *plan = &job->plan;
  int64_t tokens = tile_tokens(plan), padded = ceil_div(plan->length, 32) * 32;
  if (!(job->inputs = allocate_floats(tokens * padded))) return OUT_OF_MEMORY;
  for (int64_t token = 0; token < tokens; token++) {
    const char *row = job->dense + least(token, plan->tokens - 1) * plan->dense_stride;
    for (int64_t first = 0; first < padded; first += CHUNK) {
      float values[CHUNK];
      int64_t count = least(CHUNK, padded - first);
      widen(plan, row, first, least(count, plan->length - first), count, values);
      for (int64_t i = 0; i < count; i += 16)
        store(inputs_at(job, tokens, (first + i) / 16, token), to_decoded_order(plan->element, load(values + i)));
    }
  }
  job->task_rows = rows_for_a_task(plan->rows, GEMV_TASK_ROWS, job->threads);
  mx_for_each(job, gemv_task, ceil_div(plan->rows, job->task_rows));
  free(job->inputs);
  return DONE;
}
