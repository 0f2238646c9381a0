// Rows of a dense tensor, to and from float32.
#pragma once

#include <stdlib.h>
#include <string.h>

#include "mx.h"

INLINE uint32_t as_bits(float value) {
  uint32_t bits;
  memcpy(&bits, &value, 4);
  return bits;
}

INLINE float as_float(uint32_t bits) {
  float value;
  memcpy(&value, &bits, 4);
  return value;
}

INLINE int is_finite(float value) { return (as_bits(value) & 0x7FFFFFFF) < 0x7F800000; }
INLINE int64_t item_size(const Plan *plan) { return plan->dtype == FLOAT32 ? 4 : 2; }

INLINE uint16_t to_bfloat16(float value) {
  uint32_t bits = as_bits(value);
  return (uint16_t)(value != value ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

// Reads `count` values from column `first` on, and pads them with zeros to `padded`, a multiple of 16.
static TARGET void widen(const Plan *plan, const char *row, int64_t first, int64_t count, int64_t padded,
                         float *restrict out) {
  const uint16_t *narrow = (const uint16_t *)row + first;
  if (plan->dtype == FLOAT32) {
    memcpy(out, row + 4 * first, (size_t)count * 4);
  } else if (plan->dtype == BFLOAT16) {
    for (int64_t i = 0; i < count; i++) out[i] = as_float((uint32_t)narrow[i] << 16);
  } else {
    int64_t whole = count / 16 * 16;
    for (int64_t i = 0; i < whole; i += 16) store(out + i, load_halves(narrow + i));
    uint16_t rest[16] = {0};
    if (whole < count) store(out + whole, load_halves(memcpy(rest, narrow + whole, (size_t)(count - whole) * 2)));
  }
  memset(out + count, 0, (size_t)(padded - count) * 4);
}

// Writes `count` values from column `first` on, each rounded to nearest, ties to even.
static TARGET void narrow(const Plan *plan, const float *restrict values, int64_t first, int64_t count, char *row) {
  uint16_t *out = (uint16_t *)row + first;
  if (plan->dtype == FLOAT32) {
    memcpy(row + 4 * first, values, (size_t)count * 4);
  } else if (plan->dtype == BFLOAT16) {
    for (int64_t i = 0; i < count; i++) out[i] = to_bfloat16(values[i]);
  } else {
    int64_t whole = count / 16 * 16;
    for (int64_t i = 0; i < whole; i += 16) store_halves(out + i, load(values + i));
    if (whole == count) return;
    float rest[16] = {0};
    uint16_t rounded[16];
    store_halves(rounded, load(memcpy(rest, values + whole, (size_t)(count - whole) * 4)));
    memcpy(out + whole, rounded, (size_t)(count - whole) * 2);
  }
}

INLINE Vector through_float16(Vector v) {
  uint16_t rounded[16];
  store_halves(rounded, v);
  return load_halves(rounded);
}

// On a cache line, so that no Vector straddles two. Null if there is no memory.
INLINE float *allocate_floats(int64_t count) {
  void *memory;
  return posix_memalign(&memory, 64, (size_t)count * 4) ? NULL : memory;
}
