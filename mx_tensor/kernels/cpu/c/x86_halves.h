// Sixteen fp6 or fp8 codes as float16, in AVX2. The exponents keep their own bias, which `Tables.factors` makes up for.
#pragma once

#include <immintrin.h>
#include <string.h>

#include "mx.h"

INLINE int64_t eight_bytes(const uint8_t *bytes) {
  int64_t word;
  memcpy(&word, bytes, 8);
  return word;
}

INLINE __m256i halves(int element, const uint8_t *codes) {
  if (element == E2M3 || element == E3M2) {
    // Two reads that overlap, so that neither passes the twelfth byte.
    __m256i early = _mm256_set1_epi64x(eight_bytes(codes)), late = _mm256_set1_epi64x(eight_bytes(codes + 4));
    __m256i bytes = _mm256_blend_epi32(early, late, 0xF0);
    __m256i pairs = _mm256_shuffle_epi8(bytes, _mm256_setr_epi8(0, 1, 0, 1, 1, 2, 1, 2, 3, 4, 3, 4, 4, 5, 4, 5,  //
                                                                2, 3, 2, 3, 3, 4, 3, 4, 5, 6, 5, 6, 6, 7, 6, 7));
    // Each code goes to the top of its lane. The shift back repeats the sign, whose copies the mask removes.
    __m256i top = _mm256_mullo_epi16(pairs, _mm256_set1_epi64x(0x0001004000100400));
    return element == E2M3 ? _mm256_and_si256(_mm256_srai_epi16(top, 3), _mm256_set1_epi16((short)0x8F80))
                           : _mm256_and_si256(_mm256_srai_epi16(top, 2), _mm256_set1_epi16((short)0x9F00));
  }
  __m256i wide = _mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)codes));
  if (element == E5M2) return _mm256_slli_epi16(wide, 8);
  // Bit 14 holds a copy of the sign. Only a NaN carries into it, so the xor leaves it set for a NaN alone.
  __m256i fields = _mm256_slli_epi16(wide, 7), carried = _mm256_add_epi16(fields, _mm256_set1_epi16(0x80));
  return _mm256_xor_si256(fields, _mm256_and_si256(carried, _mm256_set1_epi16(0x4000)));
}
