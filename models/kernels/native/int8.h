// From floats to bytes, as int8.c defines it.
#pragma once
#include "vector.h"

#define BLOCK 64  // features, as in int8.py

// How far a row's bytes may lie from 128: each one, two neighbours together, and the root mean
// square of those that take the same half of each word in a run. Zero sets no limit.
typedef struct {
  int32_t single, pair, half_run;
  int32_t run;  // features: a block or half of one
} Reach;

void quantise_row(const void *x, int64_t start, uint8_t *bytes, float *scale, int64_t count,
                  Reach reach, int64_t type);
