// The vector operations of kernels.h, in NEON.
#include "mx.h"

#if defined(__aarch64__)
#include <arm_neon.h>
#include <string.h>

#define TARGET
#define INLINE static inline __attribute__((always_inline))
#define RUN mx_run_neon

enum { SUMS = 16, PANEL_ROWS = 6, PANEL_VECTORS = 1 };
typedef struct {
  float32x4_t a, b, c, d;
} Vector;
typedef float32x4_t Sum;

INLINE Vector load(const float *values) {
  return (Vector){vld1q_f32(values), vld1q_f32(values + 4), vld1q_f32(values + 8), vld1q_f32(values + 12)};
}

INLINE void store(float *values, Vector v) {
  vst1q_f32(values, v.a);
  vst1q_f32(values + 4, v.b);
  vst1q_f32(values + 8, v.c);
  vst1q_f32(values + 12, v.d);
}

INLINE Vector splat(float value) {
  float32x4_t four = vdupq_n_f32(value);
  return (Vector){four, four, four, four};
}

INLINE Vector multiply(Vector x, Vector y) { return (Vector){x.a * y.a, x.b * y.b, x.c * y.c, x.d * y.d}; }

INLINE Vector multiply_add(Vector x, Vector y, Vector z) {
  return (Vector){vfmaq_f32(z.a, x.a, y.a), vfmaq_f32(z.b, x.b, y.b), vfmaq_f32(z.c, x.c, y.c),
                  vfmaq_f32(z.d, x.d, y.d)};
}

INLINE Vector widened(int16x8_t low, int16x8_t high) {
  float16x8_t first = vreinterpretq_f16_s16(low), second = vreinterpretq_f16_s16(high);
  return (Vector){vcvt_f32_f16(vget_low_f16(first)), vcvt_high_f32_f16(first), vcvt_f32_f16(vget_low_f16(second)),
                  vcvt_high_f32_f16(second)};
}

INLINE Vector load_halves(const void *values) {
  return widened(vld1q_s16(values), vld1q_s16((const int16_t *)values + 8));
}

INLINE void store_halves(void *values, Vector v) {
  vst1q_s16(values, vreinterpretq_s16_f16(vcvt_high_f16_f32(vcvt_f16_f32(v.a), v.b)));
  vst1q_s16((int16_t *)values + 8, vreinterpretq_s16_f16(vcvt_high_f16_f32(vcvt_f16_f32(v.c), v.d)));
}

INLINE Sum empty_sum(void) { return vdupq_n_f32(0); }

INLINE Sum add_products(Sum sum, Vector x, Vector y) {
  return vfmaq_f32(vfmaq_f32(vfmaq_f32(vfmaq_f32(sum, x.a, y.a), x.b, y.b), x.c, y.c), x.d, y.d);
}

INLINE float total(Sum sum) { return vaddvq_f32(sum); }

// As `halves` in x86_halves.h, for eight codes that begin `first` bytes into the eight at `bytes`.
INLINE int16x8_t fp6_halves(int element, const uint8_t *bytes, uint8_t first) {
  uint8x16_t places = (uint8x16_t){0, 1, 0, 1, 1, 2, 1, 2, 3, 4, 3, 4, 4, 5, 4, 5} + vdupq_n_u8(first);
  int16x8_t pairs = vreinterpretq_s16_u8(vqtbl1q_u8(vcombine_u8(vld1_u8(bytes), vdup_n_u8(0)), places));
  int16x8_t top = vshlq_s16(pairs, (int16x8_t){10, 4, 6, 0, 10, 4, 6, 0});
  return element == E2M3 ? vshrq_n_s16(top, 3) & vdupq_n_s16((int16_t)0x8F80)
                         : vshrq_n_s16(top, 2) & vdupq_n_s16((int16_t)0x9F00);
}

INLINE int16x8_t byte_halves(int element, int8x8_t codes) {
  if (element != E4M3) return vshll_n_s8(codes, 8);
  int16x8_t fields = vshll_n_s8(codes, 7);
  return fields ^ (vaddq_s16(fields, vdupq_n_s16(0x80)) & vdupq_n_s16(0x4000));
}

INLINE Vector unscaled(int element, const uint8_t *codes) {
  if (element == E2M3 || element == E3M2)
    return widened(fp6_halves(element, codes, 0), fp6_halves(element, codes + 4, 2));
  int8x16_t bytes;
  if (element == E2M1) {
    // Each code's fields, in the top byte of a float16. A lookup among whole floats is slow on most cores.
    uint8x16_t tops = {0, 2, 4, 6, 8, 10, 12, 14, 128, 130, 132, 134, 136, 138, 140, 142};
    uint8x8_t packed = vld1_u8(codes);
    uint8x8x2_t nibbles = vzip_u8(packed & vdup_n_u8(15), vshr_n_u8(packed, 4));
    bytes = vreinterpretq_s8_u8(vqtbl1q_u8(tops, vcombine_u8(nibbles.val[0], nibbles.val[1])));
  } else {
    bytes = vreinterpretq_s8_u8(vld1q_u8(codes));
  }
  if (element != INT8)
    return widened(byte_halves(element, vget_low_s8(bytes)), byte_halves(element, vget_high_s8(bytes)));
  int16x8_t low = vmovl_s8(vget_low_s8(bytes)), high = vmovl_high_s8(bytes);
  return (Vector){vcvtq_f32_s32(vmovl_s16(vget_low_s16(low))), vcvtq_f32_s32(vmovl_high_s16(low)),
                  vcvtq_f32_s32(vmovl_s16(vget_low_s16(high))), vcvtq_f32_s32(vmovl_high_s16(high))};
}

#include "kernels.h"
#endif
