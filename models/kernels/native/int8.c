// From floats to bytes, after a Hadamard transform that spreads each outlier over its row.
#include "int8.h"

#include <math.h>

#define VECTORS (BLOCK / LANES)
#define PIECE 256

INLINE ints lane_numbers(void) {
  static const int32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  ints lanes;
  memcpy(&lanes, numbers, sizeof lanes);
  return lanes;
}

// Each lane's value from the lane whose number differs in the bit `gap`.
INLINE floats partners(floats values, const int gap) {
#ifdef __clang__
  floats swapped;
  UNROLLED for (int n = 0; n < LANES; n++) swapped[n] = values[n ^ gap];
  return swapped;
#else  // GCC would move those lanes one by one
  return __builtin_shuffle(values, lane_numbers() ^ gap);
#endif
}

// Turns some features' signs, as `signs` in int8.py does.
INLINE void scramble(floats block[VECTORS], uint32_t number) {
  const uint32_t own = number * number * 2654435761u;
  UNROLLED for (int v = 0; v < VECTORS; v++) {
    const words feature = (words)lane_numbers() + v * LANES, both = feature & feature >> 3;
    const words turned = (both ^ both >> 1 ^ both >> 2) << 31 ^ (own & 0x80000000);
    block[v] = (floats)((words)block[v] ^ turned);
  }
}

// The block's sums and differences, by butterflies within the vectors and then between them.
INLINE void transform(floats block[VECTORS]) {
  UNROLLED for (int gap = 1; gap < LANES; gap *= 2) {
    const floats signs = where((lane_numbers() & gap) == 0, all(1), all(-1));
    UNROLLED for (int v = 0; v < VECTORS; v++) block[v] = block[v] * signs + partners(block[v], gap);
  }
  UNROLLED for (int gap = 1; gap < VECTORS; gap *= 2)
    UNROLLED for (int v = 0; v < VECTORS; v++)
      if (!(v & gap)) {
        floats sum = block[v] + block[v + gap];
        block[v + gap] = block[v] - block[v + gap];
        block[v] = sum;
      }
}

// The same between a row's blocks, of which one that has no partner is left as it is.
INLINE void mix_blocks(float *values, int64_t count) {
  int64_t gap = BLOCK;
  while (gap < count) gap *= 2;
  while ((gap /= 2) >= BLOCK)
    for (int64_t first = 0; first + gap < count; first += 2 * gap)
      for (int64_t n = first; n < MIN(first + gap, count - gap); n += BLOCK)
        UNROLLED for (int v = 0; v < VECTORS; v++) {
          float *low = values + n + v * LANES, *high = low + gap;
          const floats half = AT(low) * (float)M_SQRT1_2, other = AT(high);
          AT(low) = half + other * (float)M_SQRT1_2;
          AT(high) = half - other * (float)M_SQRT1_2;
        }
}

// The least difference between two neighbouring bytes' values that keeps all within `reach`.
INLINE float step_for(const float *values, int64_t count, Reach reach) {
  floats singles = {0}, pairs = {0}, half_runs = {0};
  for (int64_t first = 0; first < count; first += reach.run) {
    floats squares = {0};
    for (int n = 0; n < reach.run; n += LANES) {
      const floats sizes = magnitude(AT(values + first + n));
      singles = larger(singles, sizes);
      if (reach.pair) pairs = larger(pairs, sizes + partners(sizes, 1));
      if (reach.half_run) squares += sizes * sizes;
    }
    if (!reach.half_run) continue;
    UNROLLED for (int gap = 1; gap < LANES; gap *= 2)
      if (gap != 2) squares += partners(squares, gap);
    half_runs = larger(half_runs, squares);
  }
  float step = fmaxf(largest(singles) / reach.single, 1e-20f);
  if (reach.pair) step = fmaxf(step, largest(pairs) / reach.pair);
  if (reach.half_run) step = fmaxf(step, sqrtf(largest(half_runs) / (reach.run / 2)) / reach.half_run);
  return step;
}

// The transformed row is scale * (byte - 128). Zeros fill its `count` features up to whole blocks.
void quantise_row(const void *x, int64_t start, uint8_t *restrict bytes, float *scale, int64_t count,
                  Reach reach, int64_t type) {
  const int64_t padded = PIECES(count, BLOCK) * BLOCK;
  float values[padded] __attribute__((aligned(64)));
  floats faults = {0};
  for (int64_t first = 0; first < padded; first += BLOCK) {
    floats block[VECTORS];
    if (first + BLOCK > count) {
      memset(values + first, 0, BLOCK * sizeof(float));
      load(values + first, x, start + first, count - first, type);
      UNROLLED for (int v = 0; v < VECTORS; v++) block[v] = AT(values + first + v * LANES);
    } else if (type == FLOAT32) {
      UNROLLED for (int v = 0; v < VECTORS; v++) block[v] = vector_at(x, start + first + v * LANES, FLOAT32);
    } else {
      UNROLLED for (int v = 0; v < VECTORS; v++) block[v] = vector_at(x, start + first + v * LANES, BFLOAT16);
    }
    scramble(block, first / BLOCK);
    transform(block);
    faults += block[0] * 0;  // each result depends on the whole block
    UNROLLED for (int v = 0; v < VECTORS; v++) AT(values + first + v * LANES) = block[v];
  }
  mix_blocks(values, padded);
  const float step = step_for(values, padded, reach), inverse = 1 / step;
  for (int64_t n = 0; n < padded; n += LANES) store_bytes(bytes + n, AT(values + n) * inverse + 128);
  *scale = step + total(faults);  // bytes hold no NaN, so the scale passes it on
}

void quantise(const void *x, uint8_t *bytes, float *scales, int64_t rows, int64_t count,
              const Reach *reach, int64_t type, int64_t threads) {
  const int64_t padded = PIECES(count, BLOCK) * BLOCK;
#pragma omp parallel for num_threads(threads)
  for (int64_t row = 0; row < rows; row++)
    quantise_row(x, row * count, bytes + row * padded, scales + row, count, *reach, type);
}

// From the sums of oneDNN's product to the layer's output.
void rescale(const float *products, const float *scales, const float *bias, void *out, int64_t rows,
             int64_t width, int64_t type, int64_t finish, int64_t threads) {
#pragma omp parallel for num_threads(threads)
  for (int64_t row = 0; row < rows; row++)
    for (int64_t first = 0; first < width; first += PIECE) {
      int64_t count = MIN(PIECE, width - first), at = row * width + first;
      float values[PIECE + LANES], scale = scales[row];
      if (finish == ADDED) load(values, out, at, count, type);
      for (int64_t n = 0; n < count; n++)
        values[n] = products[at + n] * scale + bias[first + n] + (finish == ADDED ? values[n] : 0);
      AT(values + count) = all(0);
      for (int64_t n = 0; n < count && (finish == GELU_TANH || finish == GELU_ERF); n += LANES)
        AT(values + n) = gelu(AT(values + n), finish, FLOAT32);
      store(out, at, values, count, type);
    }
}
