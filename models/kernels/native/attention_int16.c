// An encoder's attention in 16-bit integers, for float32 data under int8.
//
// A word holds two features of a key or a query, or two keys' values or probabilities. Each query
// has a step of its own, and each block of keys and of values has one.
#include "tiles.h"

#define LONGEST 32000  // a key's or query's norm. By Cauchy and Schwarz, no score can overflow.
#define SHARE_BITS 13  // of the block's largest probability
#define LARGEST_VALUE (INT32_MAX / KEYS / ((1 << SHARE_BITS) + 2) - 1)
#define LEAST_SIZE 1e-15f  // so that zeros have a step

INLINE words pair_of(floats low, floats high) {
  return (low_integers(low) & 0xffff) | low_integers(high) << 16;
}

INLINE floats as_floats(floats integers) { return __builtin_convertvector((ints)integers, floats); }

// A word takes a feature from each half, which needs no shuffle. `count` is whole tiles.
void round_queries(Scratch *s, int64_t count, int64_t size) {
  for (int64_t first = 0; first < count; first += LANES) {
    float *features = s->queries + first / TILE * TILE * size + first % TILE;
    floats steps = {0};
    for (int64_t f = 0; f < size; f++) steps += AT(features + f * TILE) * AT(features + f * TILE);
    for (int n = 0; n < LANES; n++) steps[n] = (sqrtf(steps[n]) + LEAST_SIZE) / LONGEST;
    AT(s->query_steps + first) = steps;
    const floats inverse = 1 / steps;
    for (float *low = features, *high = low + size / 2 * TILE; low < features + size / 2 * TILE;
         low += TILE, high += TILE)
      WORDS_AT(low) = pair_of(AT(low) * inverse, AT(high) * inverse);
  }
}

// Like the next, it returns the step. Integers hold no NaN, so the step passes one on.
static float round_keys(float *keys, int64_t count, int64_t size) {
  float longest = 0, faults = 0;
  for (float *key = keys; key < keys + count * KEY_STEP; key += KEY_STEP) {
    floats squares = AT(key + size) = all(0);
    for (int64_t f = 0; f < size; f += LANES) squares += AT(key + f) * AT(key + f);
    longest = MAX(longest, total(squares));
    faults += total(squares) * 0;
  }
  const float step = (sqrtf(longest) + LEAST_SIZE) / LONGEST, inverse = 1 / step;
  for (float *key = keys; key < keys + count * KEY_STEP; key += KEY_STEP)
    for (int64_t f = 0; f < size / 2; f += LANES)
      WORDS_AT(key + f) = pair_of(AT(key + f) * inverse, AT(key + size / 2 + f) * inverse);
  return step + faults;
}

static float round_values(float *values, int64_t count, int64_t size) {
  floats sizes = all(LEAST_SIZE), faults = {0};
  if (count % 2) memset(values + count * KEY_STEP, 0, KEY_STEP * sizeof(float));
  for (float *value = values; value < values + count * KEY_STEP; value += KEY_STEP) {
    floats own_faults = AT(value + size) = all(0), own_sizes = {0};
    for (int64_t f = 0; f < size; f += LANES) {
      own_sizes = larger(own_sizes, magnitude(AT(value + f)));
      own_faults += AT(value + f) * 0;
    }
    sizes = larger(sizes, own_sizes);
    faults += own_faults;
  }
  const float step = largest(sizes) / LARGEST_VALUE, inverse = 1 / step;
  for (int64_t key = 0; key < count; key += 2)
    for (int64_t f = 0; f < size; f += LANES) {
      const float *low = values + key * KEY_STEP + f;
      WORDS_AT(values + key / 2 * KEY_STEP + f) = pair_of(AT(low) * inverse, AT(low + KEY_STEP) * inverse);
    }
  return step + total(faults);
}

// Probabilities are rounded against the block's own peak, or those far below an earlier one would
// all be zero. `weight` is what a difference of one in them stands for.
INLINE void soften(Scratch *s, floats *fading, floats *weight, int64_t first, int64_t count, float scale) {
  floats steps[VECTORS], highest[VECTORS], added[VECTORS] = {0};
  ints best[VECTORS];
  UNROLLED for (int v = 0; v < VECTORS; v++) best[v] = (ints)AT(s->scores + v * LANES);
  for (int64_t key = 1; key < count; key++)
    UNROLLED for (int v = 0; v < VECTORS; v++)
      best[v] = larger_integers(best[v], (ints)AT(s->scores + key * TILE + v * LANES));
  UNROLLED for (int v = 0; v < VECTORS; v++) {
    steps[v] = AT(s->query_steps + first + v * LANES) * scale;
    highest[v] = as_floats((floats)best[v]) * steps[v];
  }
  for (int64_t key = 0; key < count; key += 2)
    UNROLLED for (int v = 0; v < VECTORS; v++) {
      floats shares[2];
      UNROLLED for (int n = 0; n < 2; n++) {
        const ints below = (ints)AT(s->scores + (key + n) * TILE + v * LANES) - best[v];
        shares[n] = roughly_two_to(as_floats((floats)below) * steps[v] + SHARE_BITS);
      }
      const words pair = pair_of(shares[0], key + 1 < count ? shares[1] : all(0));
      WORDS_AT(s->scores + key / 2 * TILE + v * LANES) = pair;
      added[v] = dot(added[v], pair, 0x00010001 + (words){0}, INT16);
    }
  UNROLLED for (int v = 0; v < VECTORS; v++) {
    float *peak = s->peaks + first + v * LANES, *sum = s->sums + first + v * LANES;
    const floats new_peak = larger(AT(peak), highest[v]);
    fading[v] = two_to(AT(peak) - new_peak);
    weight[v] = two_to(highest[v] - new_peak) / (1 << SHARE_BITS) + steps[v] * 0;
    AT(peak) = new_peak;
    AT(sum) = AT(sum) * fading[v] + as_floats(added[v]) * weight[v];
  }
}

INLINE void add_values(Scratch *s, float *out, const floats *fading, const floats *weight,
                       int64_t feature, int64_t count, const int rows) {
  floats sums[ROWS][VECTORS] = {0};
  multiply(sums, s->values + feature, 1, KEY_STEP, s->scores, PIECES(count, 2), rows, VECTORS, INT16);
  UNROLLED for (int r = 0; r < rows; r++)
    UNROLLED for (int v = 0; v < VECTORS; v++) {
      float *own = out + (feature + r) * TILE + v * LANES;
      AT(own) = AT(own) * fading[v] + as_floats(sums[r][v]) * weight[v];
    }
}

// All queries against the block of `count` keys, which has been loaded as floats.
void attend_in_int16(Scratch *s, const Call *c, int64_t queries, int64_t count) {
  const int64_t size = c->size;
  const float scale = LOG2_E * c->scaling[0] * round_keys(s->keys, count, size);
  const float value_step = round_values(s->values, count, size);
  for (int64_t first = 0; first < queries; first += TILE) {
    floats fading[VECTORS], weight[VECTORS];
    float *out = s->out + first * size;
    score(s, s->queries + first * size, count, size, VECTORS, INT16);
    soften(s, fading, weight, first, count, scale);
    UNROLLED for (int v = 0; v < VECTORS; v++) weight[v] *= value_step;
    int64_t feature = 0;
    for (; feature + ROWS <= size; feature += ROWS) add_values(s, out, fading, weight, feature, count, ROWS);
    if (size - feature == 4) add_values(s, out, fading, weight, feature, count, 4);
    if (size - feature == 2) add_values(s, out, fading, weight, feature, count, 2);
  }
}
