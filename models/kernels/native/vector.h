// Vectors as wide as the processor's, through the extensions that GCC and Clang share.
#pragma once
#include <stdint.h>
#include <string.h>

#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#endif

#if LANES == 16 && defined(__AVX512DQ__)
#define AVX512
#endif
#ifdef __AVX2__
#include <immintrin.h>
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
// In an unrolled loop, GCC would move all loads ahead of the sums, and run out of registers.
#if LANES == 8 && defined(__AVX__)
#define IN_ORDER(a, b) __asm__ volatile("" : "+x"(a), "+x"(b) : : "memory")
#else
#define IN_ORDER(a, b)
#endif
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define PIECES(whole, size) (((whole) + (size) - 1) / (size))

typedef float floats __attribute__((vector_size(LANES * 4)));
typedef int32_t ints __attribute__((vector_size(LANES * 4)));
typedef uint32_t words __attribute__((vector_size(LANES * 4)));
typedef floats stored_floats __attribute__((aligned(4), may_alias));
#define AT(pointer) (*(stored_floats *)(pointer))

enum { FLOAT32, BFLOAT16, INT8, INT16 };
#define BYTES(type) ((type) == INT16 ? 2 : 4 >> (type))
enum { PLAIN, GELU_TANH, GELU_ERF, ADDED };  // what becomes of a linear layer's output

INLINE floats all(float value) { return value - (floats){0}; }

INLINE floats where(ints mask, floats yes, floats no) {
  return (floats)((mask & (ints)yes) | (~mask & (ints)no));
}

INLINE floats larger(floats a, floats b) {
#ifdef AVX512
  return _mm512_max_ps(a, b);
#elif LANES == 8 && defined(__AVX__)
  return __builtin_ia32_maxps256(a, b);
#else
  return where(a > b, a, b);
#endif
}

INLINE ints larger_integers(ints a, ints b) {
#ifdef AVX512
  return (ints)_mm512_max_epi32((__m512i)a, (__m512i)b);
#elif LANES == 8 && defined(__AVX2__)
  return (ints)_mm256_max_epi32((__m256i)a, (__m256i)b);
#else
  return (ints)where(a > b, (floats)a, (floats)b);
#endif
}

INLINE float total(floats values) {
  typedef float four __attribute__((vector_size(16), aligned(4), may_alias));
  four sum = *(four *)&values;
  UNROLLED for (int n = 1; n < LANES / 4; n++) sum += ((four *)&values)[n];
  return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

INLINE float largest(floats values) {
#ifdef AVX512
  return _mm512_reduce_max_ps(values);
#else
  float most = values[0];
  UNROLLED for (int n = 1; n < LANES; n++) most = MAX(most, values[n]);
  return most;
#endif
}

// 2^x for x <= 0. It stops at 2^-80, which counts for nothing and leads to no slow subnormals.
INLINE floats two_to(floats x) {
  x = larger(all(-80.0f), x);
#ifdef AVX512
  floats f = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);  // x - floor(x)
  floats fit = (1.8671313e-03f * f + 9.0170278e-03f) * f + 5.5799915e-02f;  // within 1e-7
  return _mm512_scalef_ps(((fit * f + 0.24016445f) * f + 0.69315131f) * f + 1.0f, x);
#else
  const float rounder = 12582912.0f;  // adding it leaves the nearest integer in the low bits
  floats shifted = x + rounder, f = x - (shifted - rounder);
  floats series = 1.5403530e-4f * f + 1.3333558e-3f;  // Taylor's, within 2e-7 for |f| <= 0.5
  series = ((series * f + 9.6181291e-3f) * f + 5.5504109e-2f) * f + 2.4022651e-1f;
  series = (series * f + 6.9314718e-1f) * f + 1.0f;
  return series * (floats)(((words)shifted + 127) << 23);
#endif
}

// The same within 1e-4, also for x > 0, for a result that is rounded to 16 bits.
INLINE floats roughly_two_to(floats x) {
  const float rounder = 12582912.0f + 127;
  x = larger(all(-80.0f), x);
  floats shifted = x + rounder, f = x - (shifted - rounder);
  floats fit = ((5.5008902e-2f * f + 0.24221096f) * f + 0.69328293f) * f + 1.0f;
  return fit * (floats)((words)shifted << 23);
}

INLINE floats two_to_for(floats x, const int type) {
  return type == FLOAT32 ? two_to(x) : roughly_two_to(x);
}

INLINE floats inverse_for(floats x, const int type) {
#ifdef AVX512
  if (type != FLOAT32) return _mm512_rcp14_ps(x);
#endif
  return 1.0f / x;
}

INLINE floats magnitude(floats x) { return (floats)((words)x & 0x7fffffff); }

// As exactly as a result of this type needs.
INLINE floats gelu(floats x, int form, const int type) {
  floats size = magnitude(x), tail;  // the share of a normal distribution that lies beyond |x|
  if (form == GELU_TANH) {
    floats odds = two_to_for(size * (-2.3022082f - 0.10294324f * x * x), type);
    tail = odds * inverse_for(1.0f + odds, type);
  } else {  // Abramowitz and Stegun, 7.1.26
    floats t = inverse_for(1.0f + 0.23164189f * size, type);
    floats series = ((1.061405429f * t - 1.453152027f) * t + 1.421413741f) * t - 0.284496736f;
    tail = 0.5f * (series * t + 0.254829592f) * t * two_to_for(-0.72134752f * x * x, type);
  }
  return larger(all(0.0f), x) - size * tail;
}

INLINE float widened(uint16_t half) {
  uint32_t bits = (uint32_t)half << 16;
  float value;
  memcpy(&value, &bits, 4);
  return value;
}

INLINE uint16_t narrowed(float value) {
  uint32_t bits;
  memcpy(&bits, &value, 4);
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

INLINE floats vector_at(const void *from, int64_t start, const int type) {
  typedef uint16_t halves __attribute__((vector_size(LANES * 2), aligned(2), may_alias));
  if (type == FLOAT32) return AT((const float *)from + start);
  halves stored = *(halves *)((const uint16_t *)from + start);
#ifdef AVX512  // GCC would widen each half of the vector apart
  return (floats)((words)_mm512_cvtepu16_epi32((__m256i)stored) << 16);
#elif LANES == 8 && defined(__AVX2__)
  return (floats)((words)_mm256_cvtepu16_epi32((__m128i)stored) << 16);
#else
  return (floats)(__builtin_convertvector(stored, words) << 16);
#endif
}

INLINE void store_two(void *to, int64_t start, floats low, floats high, const int type) {
  if (type == FLOAT32) {
    AT((float *)to + start) = low;
    AT((float *)to + start + LANES) = high;
    return;
  }
#if defined(AVX512) && defined(__AVX512BF16__)
  _mm512_storeu_si512((uint16_t *)to + start, (__m512i)_mm512_cvtne2ps_pbh(high, low));
#else
  for (int n = 0; n < LANES; n++) ((uint16_t *)to)[start + n] = narrowed(low[n]);
  for (int n = 0; n < LANES; n++) ((uint16_t *)to)[start + LANES + n] = narrowed(high[n]);
#endif
}

// The low half of each word is the nearest integer.
INLINE words low_integers(floats values) { return (words)(values + 12582912.0f); }

// The nearest integers, in 8 bits.
INLINE void store_bytes(void *to, floats values) {
  const words rounded = low_integers(values);
#ifdef AVX512
  _mm_storeu_si128(to, _mm512_cvtepi32_epi8((__m512i)rounded));
#elif LANES == 8 && defined(__AVX2__)
  __m256i fours = _mm256_shuffle_epi8((__m256i)rounded, _mm256_set1_epi32(0x0c080400));
  _mm_storel_epi64(to, _mm_unpacklo_epi32(_mm256_castsi256_si128(fours), _mm256_extracti128_si256(fours, 1)));
#else
  for (int n = 0; n < LANES; n++) ((uint8_t *)to)[n] = rounded[n];
#endif
}

// Copies `count` numbers of this type, from element `start` on, as floats.
INLINE void load(float *restrict to, const void *from, int64_t start, int64_t count, int64_t type) {
  if (type == BFLOAT16) {
    int64_t n = 0;
    for (; n + LANES <= count; n += LANES) AT(to + n) = vector_at(from, start + n, BFLOAT16);
    for (; n < count; n++) to[n] = widened(((const uint16_t *)from)[start + n]);
    return;
  }
  const float *source = (const float *)from + start;
  int64_t n = 0;
  for (; n + LANES <= count; n += LANES) {
    AT(to + n) = AT(source + n);
    __asm__("");  // or the loop becomes a call of memmove, which is slow on short rows
  }
  for (; n < count; n++) to[n] = source[n];
}

INLINE void store(void *to, int64_t start, const float *restrict from, int64_t count, int64_t type) {
  if (type == FLOAT32) return load((float *)to + start, from, 0, count, FLOAT32);
  int64_t n = 0;
  for (; n + 2 * LANES <= count; n += 2 * LANES)
    store_two(to, start + n, AT(from + n), AT(from + n + LANES), BFLOAT16);
  for (; n < count; n++) ((uint16_t *)to)[start + n] = narrowed(from[n]);
}
