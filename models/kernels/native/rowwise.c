// The decoder's steps between its products, each in one pass over a row.
#include <math.h>

#include "vector.h"

#define PIECE 256
#define FEW_ROWS 8  // are done before a second thread has started

void normalise(const void *x, const void *weight, const float *epsilon, void *out, int64_t rows,
               int64_t width, int64_t type, int64_t threads) {
#pragma omp parallel for num_threads(threads) if (rows > FEW_ROWS)
  for (int64_t row = 0; row < rows; row++) {
    float values[width + LANES], weights[width];
    load(values, x, row * width, width, type);
    load(weights, weight, 0, width, type);
    floats squares = AT(values + width) = all(0);
    for (int64_t n = 0; n < width; n += LANES) squares += AT(values + n) * AT(values + n);
    float scale = 1 / sqrtf(total(squares) / width + *epsilon);
    for (int64_t n = 0; n < width; n++) values[n] = values[n] * scale * weights[n];
    store(out, row * width, values, width, type);
  }
}

// A row of `x` is `width` gates, then as many values.
void gate(const void *x, void *out, int64_t rows, int64_t width, int64_t type, int64_t threads) {
#pragma omp parallel for num_threads(threads) if (rows > FEW_ROWS)
  for (int64_t row = 0; row < rows; row++)
    for (int64_t first = 0; first < width; first += PIECE) {
      int64_t count = MIN(PIECE, width - first);
      float gates[PIECE + LANES], values[PIECE + LANES];
      load(gates, x, 2 * row * width + first, count, type);
      load(values, x, (2 * row + 1) * width + first, count, type);
      AT(gates + count) = AT(values + count) = all(0);
      for (int64_t n = 0; n < count; n += LANES) {
        floats own = AT(gates + n), odds = two_to(-1.44269504f * magnitude(own));
        AT(values + n) *= own * where(own > 0, all(1), odds) / (1.0f + odds);
      }
      store(out, row * width + first, values, count, type);
    }
}

// In place, the first `width` features of each head. The sines' first half is negated already.
void rotate(void *x, const void *cosines, const void *sines, int64_t rows, int64_t heads,
            int64_t row_stride, int64_t head_stride, int64_t width, int64_t type, int64_t threads) {
#pragma omp parallel for num_threads(threads) if (rows > FEW_ROWS)
  for (int64_t row = 0; row < rows; row++) {
    float cosine[width], sine[width], before[width + width / 2], after[width];
    load(cosine, cosines, row * width, width, type);
    load(sine, sines, row * width, width, type);
    for (int64_t head = 0; head < heads; head++) {
      int64_t at = row * row_stride + head * head_stride;
      load(before, x, at, width, type);
      load(before + width, x, at, width / 2, type);
      for (int64_t n = 0; n < width; n++)
        after[n] = before[n] * cosine[n] + before[n + width / 2] * sine[n];
      store(x, at, after, width, type);
    }
  }
}
