// The vector operations of kernels.h, in AVX2.
#include "mx.h"

#if defined(__x86_64__)
#define TARGET __attribute__((target("avx2,fma,f16c")))
#define INLINE static inline __attribute__((always_inline)) TARGET
#define RUN mx_run_avx2
#include "x86_halves.h"

enum { SUMS = 8, PANEL_ROWS = 6, PANEL_VECTORS = 1 };
#define LOOKS_UP_FP4
typedef struct {
  __m256 low, high;
} Vector;
typedef __m256 Sum;

INLINE Vector load(const float *values) { return (Vector){_mm256_loadu_ps(values), _mm256_loadu_ps(values + 8)}; }

INLINE void store(float *values, Vector v) {
  _mm256_storeu_ps(values, v.low);
  _mm256_storeu_ps(values + 8, v.high);
}

INLINE Vector splat(float value) { return (Vector){_mm256_set1_ps(value), _mm256_set1_ps(value)}; }

INLINE Vector multiply(Vector a, Vector b) {
  return (Vector){_mm256_mul_ps(a.low, b.low), _mm256_mul_ps(a.high, b.high)};
}

INLINE Vector multiply_add(Vector a, Vector b, Vector c) {
  return (Vector){_mm256_fmadd_ps(a.low, b.low, c.low), _mm256_fmadd_ps(a.high, b.high, c.high)};
}

INLINE Vector widened(__m256i both) {
  return (Vector){_mm256_cvtph_ps(_mm256_castsi256_si128(both)), _mm256_cvtph_ps(_mm256_extracti128_si256(both, 1))};
}

INLINE Vector load_halves(const void *values) { return widened(_mm256_loadu_si256(values)); }

INLINE void store_halves(void *values, Vector v) {
  _mm256_storeu_si256(values, _mm256_setr_m128i(_mm256_cvtps_ph(v.low, 0), _mm256_cvtps_ph(v.high, 0)));
}

INLINE Sum empty_sum(void) { return _mm256_setzero_ps(); }

INLINE Sum add_products(Sum sum, Vector a, Vector b) {
  return _mm256_fmadd_ps(a.high, b.high, _mm256_fmadd_ps(a.low, b.low, sum));
}

INLINE float total(Sum sum) {
  __m128 four = _mm_add_ps(_mm256_castps256_ps128(sum), _mm256_extractf128_ps(sum, 1));
  return (four[0] + four[1]) + (four[2] + four[3]);
}

// Looks up the two bytes of each code's bfloat16. A pair of Vectors shares all but the last steps.
INLINE Vector look_up_fp4(const Tables *tables, const uint8_t *codes, uint8_t scale, int span, int place) {
  const __m128i *table = (const __m128i *)tables->fp4_bytes[scale];
  __m256i bytes = span == 2 ? _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)codes))
                            : _mm256_set1_epi64x(eight_bytes(codes));
  __m256i nibbles =
      _mm256_and_si256(_mm256_srlv_epi32(bytes, _mm256_setr_epi32(0, 0, 0, 0, 4, 4, 4, 4)), _mm256_set1_epi8(15));
  __m256i low = _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(table)), nibbles);
  __m256i high = _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(table + 1)), nibbles);
  __m256i pairs = place ? _mm256_unpackhi_epi8(low, high) : _mm256_unpacklo_epi8(low, high);
  return (Vector){_mm256_castsi256_ps(_mm256_slli_epi32(pairs, 16)),
                  _mm256_castsi256_ps(_mm256_and_si256(pairs, _mm256_set1_epi32(-0x10000)))};
}

// That is 0, 4, 8, 12, 1, 5, 9, 13, and then each of those plus 2.
INLINE Vector to_lookup_order(Vector v) {
  __m256i evens_first = _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7);
  __m256 a = _mm256_permutevar8x32_ps(v.low, evens_first), b = _mm256_permutevar8x32_ps(v.high, evens_first);
  return (Vector){_mm256_shuffle_ps(a, b, 0x88), _mm256_shuffle_ps(a, b, 0xDD)};
}

INLINE Vector from_lookup_order(Vector v) {
  __m256i in_turn = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
  return (Vector){_mm256_permutevar8x32_ps(_mm256_unpacklo_ps(v.low, v.high), in_turn),
                  _mm256_permutevar8x32_ps(_mm256_unpackhi_ps(v.low, v.high), in_turn)};
}

INLINE __m256 eight_integers(const uint8_t *codes) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)codes)));
}

INLINE Vector unscaled(int element, const uint8_t *codes) {
  if (element == INT8) return (Vector){eight_integers(codes), eight_integers(codes + 8)};
  return widened(halves(element, codes));
}

#include "kernels.h"
#endif
