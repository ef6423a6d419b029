// The scaling around an int8 product, in one pass before it and one after.
#include "vector.h"

#define PIECE 256

// Each row as bytes from its least to its largest value: x = scale * byte + offset.
void quantise(const void *x, uint8_t *bytes, float *scales, float *offsets, int64_t rows,
              int64_t width, int64_t type, int64_t threads) {
#pragma omp parallel for num_threads(threads)
  for (int64_t row = 0; row < rows; row++) {
    float values[width + LANES];
    load(values, x, row * width, width, type);
    AT(values + width) = all(values[0]);
    floats highs = AT(values), lows = -highs, faults = {0};
    for (int64_t n = 0; n < width; n += LANES) {
      highs = larger(highs, AT(values + n));
      lows = larger(lows, -AT(values + n));
      faults += AT(values + n) * 0;
    }
    float high = highs[0], low = -lows[0];
    for (int n = 1; n < LANES; n++) high = MAX(high, highs[n]), low = MIN(low, -lows[n]);
    float scale = MAX((high - low) / 255, 1e-20f), inverse = 1 / scale;
    uint8_t *restrict out = bytes + row * width;
    for (int64_t n = 0; n < width; n++) out[n] = (int32_t)((values[n] - low) * inverse + 0.5f);
    scales[row] = scale;
    offsets[row] = low + total(faults);  // bytes hold no NaN, so the offset passes it on
  }
}

// From the products of the bytes to the layer's output. `sums` are those of each row of weights.
void rescale(const float *products, const float *scales, const float *offsets, const float *sums,
             const float *bias, void *out, int64_t rows, int64_t width, int64_t type,
             int64_t finish, int64_t threads) {
#pragma omp parallel for num_threads(threads)
  for (int64_t row = 0; row < rows; row++)
    for (int64_t first = 0; first < width; first += PIECE) {
      int64_t count = MIN(PIECE, width - first), at = row * width + first;
      float values[PIECE + LANES], scale = scales[row], offset = offsets[row];
      if (finish == ADDED) load(values, out, at, count, type);
      for (int64_t n = 0; n < count; n++)
        values[n] = products[at + n] * scale + sums[first + n] * offset + bias[first + n] +
                    (finish == ADDED ? values[n] : 0);
      AT(values + count) = all(0);
      for (int64_t n = 0; n < count && (finish == GELU_TANH || finish == GELU_ERF); n += LANES)
        AT(values + n) = gelu(AT(values + n), finish);
      store(out, at, values, count, type);
    }
}
