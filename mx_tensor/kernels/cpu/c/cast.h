// The cast and its inverse: twins of numerics/cast.py. Their loops are plain C, which the compiler vectorizes.
#pragma once

#include "decode.h"

enum { CAST_TASK_VALUES = 1 << 15 };

INLINE int mantissa_bits(int element) {
  return element == E2M1 ? 1 : element == INT8 ? 6 : element == E2M3 || element == E4M3 ? 3 : 2;
}
INLINE int least_exponent(int element) {
  return element == E3M2 ? -2 : element == E4M3 ? -6 : element == E5M2 ? -14 : 0;
}

INLINE float largest(int element) {
  return (const float[]){
      [E2M1] = 6, [E2M3] = 7.5f, [E3M2] = 28, [E4M3] = 448, [E5M2] = 57344, [INT8] = 127.0f / 64}[element];
}

// As `encode_elements`.
INLINE uint32_t encode(int element, float value) {
  int32_t top = (int32_t)as_bits(largest(element)), magnitude = (int32_t)(as_bits(value) & 0x7FFFFFFF);
  int32_t lowest = 127 + least_exponent(element), mantissa = mantissa_bits(element);
  magnitude = magnitude < top ? magnitude : top;
  int32_t exponent = magnitude >> 23 > lowest ? magnitude >> 23 : lowest;
  uint32_t rounder = (uint32_t)(exponent + 23 - mantissa) << 23, sign = as_bits(value) >> 31;
  uint32_t steps = as_bits(as_float((uint32_t)magnitude) + as_float(rounder)) - rounder;
  uint32_t code = steps + ((uint32_t)(exponent - lowest) << mantissa);
  return element == INT8 ? ((code ^ -sign) + sign) & 0xFF : code | sign << (bits_of(element) - 1);
}

INLINE uint8_t e8m0_scale(int element, int32_t peak, int32_t carry) {
  if (peak >= 0x7F800000) return 255;
  int32_t normalised = peak < 1 << 23 ? 2 * peak - (1 << 23) : peak;
  int32_t scale = ((normalised + carry) >> 23) - ((int32_t)(as_bits(largest(element)) >> 23) - 127);
  return (uint8_t)(scale < 0 ? 0 : scale > 254 ? 254 : scale);
}

INLINE uint8_t e4m3_scale(int32_t peak, float unit) {
  if (peak >= 0x7F800000) return 0x7F;
  uint32_t code = encode(E4M3, peak ? as_float((uint32_t)peak) / unit : 1);
  return (uint8_t)(code ? code : 1);
}

INLINE void pack(int element, const uint32_t *restrict codes, int64_t count, uint8_t *restrict out) {
  if (bits_of(element) == 4) {
    for (int64_t i = 0; i < count / 2; i++) out[i] = (uint8_t)(codes[2 * i] | codes[2 * i + 1] << 4);
  } else if (bits_of(element) == 6) {
    for (int64_t i = 0; i < count / 4; i++) {
      uint32_t word = codes[4 * i] | codes[4 * i + 1] << 6 | codes[4 * i + 2] << 12 | codes[4 * i + 3] << 18;
      out[3 * i] = (uint8_t)word, out[3 * i + 1] = (uint8_t)(word >> 8), out[3 * i + 2] = (uint8_t)(word >> 16);
    }
  } else {
    for (int64_t i = 0; i < count; i++) out[i] = (uint8_t)codes[i];
  }
}

// Divides a block by the scale that it gives. One with NaN or Inf becomes zeros.
INLINE uint8_t scale_block(int element, const Job *job, int64_t row, float *values) {
  int64_t size = job->plan.block_size;
  int32_t peaks[16] = {0}, peak = 0;
  for (int64_t first = 0; first < size; first += 16)
    for (int i = 0; i < 16; i++) {
      int32_t magnitude = (int32_t)(as_bits(values[first + i]) & 0x7FFFFFFF);
      peaks[i] = magnitude > peaks[i] ? magnitude : peaks[i];
    }
#pragma GCC unroll 1
  for (int i = 0; i < 16; i++) peak = peaks[i] > peak ? peaks[i] : peak;
  uint8_t scale;
  if (job->tensor_scale) {
    scale = e4m3_scale(peak, under(largest(element), job->tensor_scale[row]));
    float step = under(job->tables->scales[scale], job->tensor_scale[row]);
#pragma GCC unroll 1
    for (int i = 0; i < 16; i++) values[i] /= step;
  } else {
    scale = e8m0_scale(element, peak, (int32_t)job->plan.carry);
    Vector factor = splat(job->tables->scales[(uint8_t)(254 - scale)]);
    for (int64_t i = 0; i < size; i += 16) store(values + i, multiply(load(values + i), factor));
  }
  if (peak >= 0x7F800000) memset(values, 0, (size_t)size * 4);
  return scale;
}

INLINE void quantize_row(int element, const Job *job, int64_t row) {
  const Plan *plan = &job->plan;
  int64_t size = plan->block_size, padded = ceil_div(plan->length, size) * size;
  uint8_t *scales = job->scale + row * plan->scale_stride;
  for (int64_t first = 0; first < padded; first += CHUNK) {
    int64_t count = least(CHUNK, padded - first);
    float values[CHUNK];
    uint32_t codes[CHUNK];
    widen(plan, job->dense + row * plan->dense_stride, first, least(count, plan->length - first), count, values);
    for (int64_t i = 0; i < count; i += size) *scales++ = scale_block(element, job, row, values + i);
    for (int64_t i = 0; i < count; i++) codes[i] = encode(element, values[i]);
    pack(element, codes, count, job->data + row * plan->data_stride + first * bits_of(element) / 8);
  }
}

// NVFP4's values are each element times its step, which the matmuls never form.
static TARGET void decode_with_tensor_scale(const Job *job, int64_t row, int64_t first, int64_t count, float *out) {
  enum { E4M3_ONE = 0x38 };
  const uint8_t *codes = job->data + row * job->plan.data_stride, *scales = job->scale + row * job->plan.scale_stride;
  const Tables *tables = job->tables;
  for (int64_t i = 0, at = first / 16; i < count; i += 16, at++) {
    Vector elements = from_decoded_order(E2M1, decode(E2M1, tables, codes + at * 8, E4M3_ONE, 1, 0, 0));
    elements = multiply(elements, splat(tables->headroom));
    store(out + i, multiply(elements, splat(under(tables->scales[scales[at]], job->tensor_scale[row]))));
  }
  float limit = tables->limit;
  for (int64_t i = 0; i < count; i++) out[i] = saturated(1, out[i], limit);
}

static TARGET void dequantize_row(const Job *job, int64_t row) {
  const Plan *plan = &job->plan;
  for (int64_t first = 0; first < plan->length; first += CHUNK) {
    int64_t count = least(CHUNK, plan->length - first);
    float values[CHUNK];
    (job->tensor_scale ? decode_with_tensor_scale : decode_exactly)(job, row, first, ceil_div(count, 16) * 16, values);
    narrow(plan, values, first, count, job->dense + row * plan->dense_stride);
  }
}

static TARGET void cast_task(const Job *job, int64_t index) {
  for (int64_t row = index * job->task_rows; row < least((index + 1) * job->task_rows, job->plan.rows); row++)
    if (job->plan.operation == QUANTIZE)
      WITH_ELEMENT(job->plan.element, quantize_row, job, row);
    else
      dequantize_row(job, row);
}

static TARGET int cast(Job *job) {
  job->task_rows = ceil_div(CAST_TASK_VALUES, job->plan.length);
  mx_for_each(job, cast_task, ceil_div(job->plan.rows, job->task_rows));
  return DONE;
}
