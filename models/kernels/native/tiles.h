// The products of attention for a tile of queries, in any type that has a dot product.
#pragma once
#include "attention.h"
#include "dots.h"

#define ROWS 6

// They lie too far apart for the processor to foresee, so a few are fetched between products.
INLINE void fetch_some(Scratch *s, int64_t most) {
  for (; most && s->coming_count; most--) {
    const char *row = s->coming[--s->coming_count];
    for (int64_t n = 0; n < s->key_bytes; n += 64) __builtin_prefetch(row + n, 0, 2);
  }
}

// sums[r][v] += left[r * row_step + n * step] . right[n][v], for n below `count`
INLINE void multiply(floats sums[ROWS][VECTORS], const float *left, int64_t row_step, int64_t step,
                     const float *right, int64_t count, const int rows, const int vectors,
                     const int type) {
  for (int64_t n = 0; n < count; n++, left += step, right += TILE) {
    words lanes[VECTORS];
    UNROLLED for (int v = 0; v < vectors; v++) lanes[v] = WORDS_AT(right + v * LANES);
    UNROLLED for (int r = 0; r < rows; r++) {
      words factor = repeated(left + r * row_step);
      UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = dot(sums[r][v], lanes[v], factor, type);
    }
  }
}

// The scores of `count` keys, yet to be scaled.
INLINE void score(Scratch *s, const float *queries, int64_t count, int64_t size, const int vectors,
                  const int type) {
  for (int64_t key = 0; key < count; key += ROWS) {
    floats sums[ROWS][VECTORS] = {0};
    fetch_some(s, 2);
    multiply(sums, s->keys + key * KEY_STEP, KEY_STEP, 1, queries, PIECES(size, IN_A_WORD(type)),
             ROWS, vectors, type);
    UNROLLED for (int r = 0; r < ROWS; r++)
      UNROLLED for (int v = 0; v < vectors; v++)
        AT(s->scores + (key + r) * TILE + v * LANES) = sums[r][v];
  }
}
