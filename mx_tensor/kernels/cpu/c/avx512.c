// The vector operations of kernels.h, in AVX-512.
#include "mx.h"

#if defined(__x86_64__)
#define TARGET __attribute__((target("avx2,fma,f16c,avx512f,avx512bw,avx512vl")))
#define INLINE static inline __attribute__((always_inline)) TARGET
#define RUN mx_run_avx512
#include "x86_halves.h"

enum { SUMS = 24, PANEL_ROWS = 12, PANEL_VECTORS = 2 };
#define LOOKS_UP_FP4
typedef __m512 Vector;
typedef __m512 Sum;

INLINE Vector load(const float *values) { return _mm512_loadu_ps(values); }
INLINE void store(float *values, Vector v) { _mm512_storeu_ps(values, v); }
INLINE Vector splat(float value) { return _mm512_set1_ps(value); }
INLINE Vector multiply(Vector a, Vector b) { return _mm512_mul_ps(a, b); }
INLINE Vector multiply_add(Vector a, Vector b, Vector c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Vector load_halves(const void *values) { return _mm512_cvtph_ps(_mm256_loadu_si256(values)); }

// Without optimization, gcc 12's intrinsic is a macro that passes -1 for its mask.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wsign-conversion"
INLINE void store_halves(void *values, Vector v) { _mm256_storeu_si256(values, _mm512_cvtps_ph(v, 0)); }
#pragma GCC diagnostic pop

INLINE Sum empty_sum(void) { return _mm512_setzero_ps(); }
INLINE Sum add_products(Sum sum, Vector a, Vector b) { return _mm512_fmadd_ps(a, b, sum); }
INLINE float total(Sum sum) { return _mm512_reduce_add_ps(sum); }

// The codes' two words take turns in the lanes, since one read then serves them all.
INLINE Vector look_up_fp4(const Tables *tables, const uint8_t *codes, uint8_t scale, int span, int place) {
  (void)span;
  __m512i shifts = _mm512_setr_epi32(0, 0, 4, 4, 8, 8, 12, 12, 16, 16, 20, 20, 24, 24, 28, 28);
  return _mm512_permutexvar_ps(_mm512_srlv_epi32(_mm512_set1_epi64(eight_bytes(codes + 8 * place)), shifts),
                               load(tables->fp4_values[scale]));
}

INLINE Vector to_lookup_order(Vector v) {
  return _mm512_permutexvar_ps(_mm512_setr_epi32(0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15), v);
}

INLINE Vector from_lookup_order(Vector v) {
  return _mm512_permutexvar_ps(_mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15), v);
}

INLINE Vector unscaled(int element, const uint8_t *codes) {
  if (element == INT8) return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)codes)));
  return _mm512_cvtph_ps(halves(element, codes));
}

#include "kernels.h"
#endif
