// A row of a packed weight as float32, 16 values at a time. NVFP4's lack their tensor scale, which is left for the sum.
#pragma once

#include "dense.h"

// Runs `function(element, ...)` with the element as a constant, so that each gets code of its own.
#define WITH_ELEMENT(element, function, ...)         \
  ((element) == E2M1   ? function(E2M1, __VA_ARGS__) \
   : (element) == E2M3 ? function(E2M3, __VA_ARGS__) \
   : (element) == E3M2 ? function(E3M2, __VA_ARGS__) \
   : (element) == E4M3 ? function(E4M3, __VA_ARGS__) \
   : (element) == E5M2 ? function(E5M2, __VA_ARGS__) \
                       : function(INT8, __VA_ARGS__))

// Columns that are decoded at a time. The rows of a panel then stay in the first cache.
enum { CHUNK = 256 };

INLINE int bits_of(int64_t element) { return element == E2M1 ? 4 : element == E2M3 || element == E3M2 ? 6 : 8; }

// The shift from the index of a Vector in a row to that of its block.
INLINE int block_shift(const Plan *plan) { return __builtin_ctzll((unsigned long long)plan->block_size) - 4; }

INLINE int rounds_to_float16(const Job *job) { return job->plan.dtype == FLOAT16 && !job->tensor_scale; }

#ifdef LOOKS_UP_FP4
INLINE Vector to_decoded_order(int64_t element, Vector v) { return element == E2M1 ? to_lookup_order(v) : v; }
INLINE Vector from_decoded_order(int64_t element, Vector v) { return element == E2M1 ? from_lookup_order(v) : v; }
#else
#define to_decoded_order(element, v) (v)
#define from_decoded_order(element, v) (v)
#endif

// Fast, not complete: each value is that of `dequantize`, or else Inf or NaN.
// It gives the Vector at `place`, of the `span` with one scale that begin at `codes`.
INLINE Vector decode(int element, const Tables *tables, const uint8_t *codes, uint8_t scale, int span, int place,
                     int to_float16) {
#ifdef LOOKS_UP_FP4
  if (element == E2M1) return look_up_fp4(tables, codes, scale, span, place);
#else
  (void)span;
#endif
  Vector values = multiply(unscaled(element, codes + place * 2 * bits_of(element)), splat(tables->factors[scale]));
  return to_float16 ? through_float16(values) : values;
}

INLINE float element_at(const Job *job, const uint8_t *codes, int64_t column) {
  int bits = bits_of(job->plan.element), start = (int)(column * bits % 8);
  const uint8_t *byte = codes + column * bits / 8;
  int word = start + bits > 8 ? byte[0] | byte[1] << 8 : byte[0];
  return job->tables->elements[word >> start & ((1 << bits) - 1)];
}

// Only an element that is itself Inf gives Inf.
INLINE float saturated(float element, float step, float limit) {
  float value = element * step, bound = is_finite(element) ? limit : __builtin_inff();
  return value > bound ? bound : value < -bound ? -bound : value;
}

static TARGET void decode_slowly(const Job *job, int64_t row, int64_t first, int64_t count, float *out) {
  const Plan *plan = &job->plan;
  const uint8_t *codes = job->data + row * plan->data_stride, *scales = job->scale + row * plan->scale_stride;
  for (int64_t i = 0, column = first; i < count; i++, column++) {
    float step = job->tables->scales[scales[column >> (block_shift(plan) + 4)]] / job->tables->headroom;
    // Foreign data may hold anything in the padding of a short block.
    out[i] = column < plan->length ? saturated(element_at(job, codes, column), step, job->tables->limit) : 0;
  }
  for (int64_t i = 0; i < count && rounds_to_float16(job); i += 16) store(out + i, through_float16(load(out + i)));
}

// Gives whether all the values are finite.
INLINE int decode_quickly(int element, const Job *job, int64_t row, int64_t first, int64_t count, float *out) {
  const uint8_t *codes = job->data + row * job->plan.data_stride, *scales = job->scale + row * job->plan.scale_stride;
  const Tables *tables = job->tables;
  int shift = block_shift(&job->plan), to_float16 = rounds_to_float16(job);
  Sum check = empty_sum();
  for (int64_t i = 0, at = first / 16; i < count; i += 16, at++) {
    Vector values = decode(element, tables, codes + at * 2 * bits_of(element), scales[at >> shift], 1, 0, to_float16);
    check = add_products(check, values, splat(0));
    store(out + i, from_decoded_order(element, values));
  }
  return is_finite(total(check));
}

// `first` and `count` are multiples of 16.
static TARGET void decode_exactly(const Job *job, int64_t row, int64_t first, int64_t count, float *out) {
  if (!WITH_ELEMENT(job->plan.element, decode_quickly, job, row, first, count, out))
    decode_slowly(job, row, first, count, out);
}

// The twin of `applied` in numerics/tensor_scale.py.
INLINE float under(float value, float tensor_scale) {
  return tensor_scale < 0 ? value / -tensor_scale : value * tensor_scale;
}

// Stores one token's outputs for `count` rows of the weight, at most CHUNK, from their sums.
static TARGET void finish(const Job *job, int64_t token, int64_t first, int64_t count, float *restrict sums) {
  const Plan *plan = &job->plan;
  if (job->tensor_scale)
    for (int64_t i = 0; i < count; i++) sums[i] = under(sums[i], job->tensor_scale[first + i]) * job->tables->headroom;
  if (job->bias) {
    float bias[CHUNK];
    widen(plan, job->bias, first, count, ceil_div(count, 16) * 16, bias);
    for (int64_t i = 0; i < count; i++) sums[i] += bias[i];
  }
  narrow(plan, sums, first, count, job->out + token * plan->rows * item_size(plan));
}
