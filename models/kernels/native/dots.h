// Dot products within each lane, whose word holds a float, two 16-bit numbers or four bytes.
//
// Without the instructions, plain arithmetic gives the same sums, so tests run on any processor.
#pragma once
#include "vector.h"

typedef words stored_words __attribute__((aligned(4), may_alias));
typedef uint32_t stored_word __attribute__((aligned(2), may_alias));
#define WORDS_AT(pointer) (*(stored_words *)(pointer))
#define IN_A_WORD(type) (4 / BYTES(type))

#if defined(AVX512) && defined(__AVX512BF16__)
#define HAS_BFLOAT16
#endif
#if LANES == 16 && defined(__AVX512VNNI__)
#define VNNI ""  // what comes before its instructions' names
#elif LANES == 8 && defined(__AVXVNNI__)
#define VNNI "%{vex%} "
#elif LANES == 16 && defined(__AVX512BW__) || LANES == 8 && defined(__AVX2__)
#define HAS_NARROW_SUMS
#endif

INLINE words repeated(const void *word) { return *(const stored_word *)word + (words){0}; }

// In int8, `left` is unsigned and `right` is signed. In int8 and int16, the sums are integers.
// It is written in assembly because GCC would copy each sum to another register and back.
INLINE floats dot(floats sums, words left, words right, const int type) {
  if (type == FLOAT32) return sums + (floats)left * (floats)right;
  if (type == BFLOAT16) {
#ifdef HAS_BFLOAT16
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(left), "v"(right));
    return sums;
#else
    sums += (floats)(left & 0xffff0000) * (floats)(right & 0xffff0000);
    return sums + (floats)(left << 16) * (floats)(right << 16);
#endif
  }
  if (type == INT16) {
#if defined(VNNI)
    __asm__(VNNI "vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(left), "v"(right));
#elif defined(HAS_NARROW_SUMS)
    words pairs;
    __asm__("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+v"(sums), "=&v"(pairs) : "v"(left), "v"(right));
#else
    UNROLLED for (int shift = 0; shift < 32; shift += 16)
      sums = (floats)((ints)sums + ((ints)(left << shift) >> 16) * ((ints)(right << shift) >> 16));
#endif
    return sums;
  }
#if defined(VNNI)
  __asm__(VNNI "vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(left), "v"(right));
#else
  UNROLLED for (int shift = 0; shift < 32; shift += 8)
    sums = (floats)((ints)sums + (ints)(left << shift >> 24) * ((ints)(right << shift) >> 24));
#endif
  return sums;
}

#ifdef HAS_NARROW_SUMS
// Without VNNI, each half of a word sums its two bytes' products in 16 bits, which wrap around.
INLINE words narrow_dot(words sums, words left, words right) {
  words pairs;
  __asm__("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0" : "+v"(sums), "=&v"(pairs) : "v"(left), "v"(right));
  return sums;
}

// A load that GCC won't replace by a copy of a register, which would take an arithmetic unit.
INLINE words loaded(const void *from) { return *(const volatile stored_words *)from; }

INLINE ints sum_of_halves(words sums) {
  __asm__("vpmaddwd %1, %0, %0" : "+v"(sums) : "vm"(0x00010001 + (words){0}));
  return (ints)sums;
}
#endif
