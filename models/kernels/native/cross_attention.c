// Attention to an encoder's output itself, which serves as every head's keys and values.
//
// Each head's query is first made as wide as the model. A block of the encoding is then read once
// for all heads, with the features along the lanes, while the next block is fetched.
#include <math.h>

#include "dots.h"

#define KEYS 64  // in a block
#define PARTS 4  // of a window, so that few windows keep several threads busy
#define GROUP 6  // queries at once
#define VECTORS (LANES == 16 ? 4 : 2)  // as many as the registers hold
#define LOG2_E 1.44269504f             // scores are powers of two
#define NOTHING -1e30f                 // the peak before any key

typedef struct {
  const char *keys;    // the block's first row of the encoding
  const char *coming;  // the next byte to fetch
  int64_t count, width;
  float scores[GROUP][KEYS], fading[GROUP];
  uint16_t halves[GROUP][KEYS];  // the scores again, in bfloat16
} __attribute__((aligned(64))) Block;

// A query's result over one part is `width` features, and then these two. In bfloat16, each two
// vectors of it hold their even features first, and then their odd ones.
enum { PEAK, SUM, TRAILER = 16 };

// Scoring and adding each read the block once, so each fetches half as much as it reads.
INLINE void fetch(const char **coming, const int bytes_read) {
  UNROLLED for (int n = 0; n < bytes_read / 2; n += 64) __builtin_prefetch(*coming + n, 0, 2);
  *coming += bytes_read / 2;
}

INLINE void store_totals(float *to, const floats sums[VECTORS]) {
#ifdef AVX512  // four sums across lanes share their shuffles
  __m512d low = (__m512d)(_mm512_unpacklo_ps(sums[0], sums[1]) + _mm512_unpackhi_ps(sums[0], sums[1]));
  __m512d high = (__m512d)(_mm512_unpacklo_ps(sums[2], sums[3]) + _mm512_unpackhi_ps(sums[2], sums[3]));
  __m512 quarters = (__m512)_mm512_unpacklo_pd(low, high) + (__m512)_mm512_unpackhi_pd(low, high);
  __m256 halves = _mm512_castps512_ps256(quarters) + _mm512_extractf32x8_ps(quarters, 1);
  _mm_storeu_ps(to, _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1));
#else
  UNROLLED for (int k = 0; k < VECTORS; k++) to[k] = total(sums[k]);
#endif
}

INLINE void score_block(Block *b, const char *queries, const int group, const int type) {
  const int64_t row_bytes = b->width * BYTES(type);
  const char *coming = b->coming;
  for (int64_t key = 0; key < b->count; key += VECTORS) {
    floats sums[GROUP][VECTORS] = {0};
    const char *rows[VECTORS];
    UNROLLED for (int k = 0; k < VECTORS; k++)
      rows[k] = b->keys + MIN(key + k, b->count - 1) * row_bytes;
    for (int64_t byte = 0; byte < row_bytes; byte += sizeof(words)) {
      words keys[VECTORS];
      fetch(&coming, sizeof keys);
      UNROLLED for (int k = 0; k < VECTORS; k++) keys[k] = WORDS_AT(rows[k] + byte);
      UNROLLED for (int q = 0; q < group; q++) {
        const words query = WORDS_AT(queries + q * row_bytes + byte);
        UNROLLED for (int k = 0; k < VECTORS; k++) sums[q][k] = dot(sums[q][k], query, keys[k], type);
      }
    }
    UNROLLED for (int q = 0; q < group; q++) store_totals(b->scores[q] + key, sums[q]);
  }
  b->coming = coming;
}

// One query's step of a running softmax.
INLINE void weigh_scores(Block *b, int query, float *trailer, const int type) {
  float *scores = b->scores[query], peak = trailer[PEAK];
  for (int64_t key = b->count; key < KEYS; key++) scores[key] = 2 * NOTHING;
  floats peaks = AT(scores), added = {0};
  for (int key = LANES; key < KEYS; key += LANES) peaks = larger(peaks, AT(scores + key));
  peak = MAX(peak, largest(peaks));
  for (int key = 0; key < KEYS; key += LANES)
    added += AT(scores + key) = two_to(AT(scores + key) - peak);
  if (type == BFLOAT16) store(b->halves[query], 0, scores, KEYS, BFLOAT16);
  b->fading[query] = two_to(all(trailer[PEAK] - peak))[0];
  trailer[PEAK] = peak;
  trailer[SUM] = trailer[SUM] * b->fading[query] + total(added);
}

// In bfloat16, a word gets one feature of both rows.
INLINE void load_values(words values[VECTORS], const char *row, const char *next, const int type) {
  UNROLLED for (int v = 0; v < VECTORS; v++) {
    const int byte = v / IN_A_WORD(type) * sizeof(words);
    const words first = WORDS_AT(row + byte), second = WORDS_AT(next + byte);
    if (type == FLOAT32) values[v] = first;
    else if (v % 2) values[v] = first >> 16 | (second & 0xffff0000);
    else values[v] = (first & 0xffff) | second << 16;
  }
}

INLINE void add_block(Block *b, float *results, const int group, const int type) {
  const int64_t width = b->width, count = b->count, row_bytes = width * BYTES(type);
  const char *coming = b->coming;
  for (int64_t f = 0; f < width; f += VECTORS * LANES) {
    floats sums[GROUP][VECTORS];
    UNROLLED for (int q = 0; q < group; q++)
      UNROLLED for (int v = 0; v < VECTORS; v++)
        sums[q][v] = AT(results + q * (width + TRAILER) + f + v * LANES) * b->fading[q];
    for (int64_t key = 0; key < count; key += IN_A_WORD(type)) {
      const char *row = b->keys + key * row_bytes + f * BYTES(type);
      words values[VECTORS];
      fetch(&coming, sizeof values);
      load_values(values, row, key + 1 < count ? row + row_bytes : row, type);
      UNROLLED for (int q = 0; q < group; q++) {
        const words weight = type == FLOAT32 ? repeated(b->scores[q] + key) : repeated(b->halves[q] + key);
        UNROLLED for (int v = 0; v < VECTORS; v++) sums[q][v] = dot(sums[q][v], weight, values[v], type);
      }
    }
    UNROLLED for (int q = 0; q < group; q++)
      UNROLLED for (int v = 0; v < VECTORS; v++)
        AT(results + q * (width + TRAILER) + f + v * LANES) = sums[q][v];
  }
}

INLINE void attend_block(Block *b, const char *queries, float *results, const int group,
                         const int type) {
  b->coming = b->keys + b->count * b->width * BYTES(type);
  score_block(b, queries, group, type);
  for (int q = 0; q < group; q++)
    weigh_scores(b, q, results + q * (b->width + TRAILER) + b->width, type);
  add_block(b, results, group, type);
}

// An even number of queries, against `positions` rows of their window's encoding.
INLINE void attend_part(const char *queries, const char *encoding, float *results, int64_t count,
                        int64_t positions, int64_t width, const int type) {
  const int64_t row_bytes = width * BYTES(type), result_size = width + TRAILER;
  Block block = {.width = width};
  memset(results, 0, count * result_size * sizeof(float));
  for (int64_t q = 0; q < count; q++) results[q * result_size + width + PEAK] = NOTHING;
  for (int64_t start = 0; start < positions; start += KEYS) {
    block.keys = encoding + start * row_bytes;
    block.count = MIN(KEYS, positions - start);
    int64_t q = 0;
    for (; q + GROUP <= count; q += GROUP)
      attend_block(&block, queries + q * row_bytes, results + q * result_size, GROUP, type);
    for (; q < count; q += 2)
      attend_block(&block, queries + q * row_bytes, results + q * result_size, 2, type);
  }
}

// A head's query, times that head's key weights.
INLINE void widen(char *wide, const char *query, const char *weights, int64_t size, int64_t width,
                  const int type) {
  const float scale = LOG2_E / sqrtf(size);
  float factors[size], features[width];
  load(factors, query, 0, size, type);
  for (int64_t f = 0; f < width; f += VECTORS * LANES) {
    floats sums[VECTORS] = {0};
    for (int64_t n = 0; n < size; n++)
      UNROLLED for (int v = 0; v < VECTORS; v++)
        sums[v] += factors[n] * vector_at(weights, n * width + f + v * LANES, type);
    UNROLLED for (int v = 0; v < VECTORS; v++) AT(features + f + v * LANES) = sums[v] * scale;
  }
  store(wide, 0, features, width, type);
}

// Joins a query's results, which lie `apart`, and multiplies by its head's value weights.
INLINE void narrow(char *out, const float *results, int64_t apart, const char *weights,
                   const char *bias, int64_t size, int64_t width, const int type) {
  float peak = NOTHING, sum = 0, joined[width], features[size];
  memset(joined, 0, sizeof joined);
  for (int part = 0; part < PARTS; part++) peak = MAX(peak, results[part * apart + width + PEAK]);
  for (int part = 0; part < PARTS; part++, results += apart) {
    const float share = two_to(all(results[width + PEAK] - peak))[0];
    sum += share * results[width + SUM];
    for (int64_t f = 0; f < width; f += LANES) AT(joined + f) += share * AT(results + f);
  }
  load(features, bias, 0, size, type);
  for (int64_t n = 0; n < size; n++) {
    floats sums[2] = {0};
    for (int64_t f = 0; f < width; f += 2 * LANES) {
      const char *from = weights + (n * width + f) * BYTES(type);
      if (type == FLOAT32) {
        sums[0] += AT(joined + f) * AT(from);
        sums[1] += AT(joined + f + LANES) * AT(from + sizeof(floats));
      } else {
        sums[0] += AT(joined + f) * (floats)(WORDS_AT(from) << 16);
        sums[1] += AT(joined + f + LANES) * (floats)(WORDS_AT(from) & 0xffff0000);
      }
    }
    features[n] += total(sums[0] + sums[1]) / sum;
  }
  store(out, 0, features, size, type);
}

// Calls an inlined function with `type` as a constant.
#define BY_TYPE(function, ...) \
  (type == FLOAT32 ? function(__VA_ARGS__, FLOAT32) : function(__VA_ARGS__, BFLOAT16))

// How many floats `cross_attend` needs in `results`, for each head of each token.
int64_t cross_result_size(int64_t width) { return PARTS * (width + TRAILER); }

// `queries` and `out` are [windows, tokens, width]. `wide` has room for [windows, tokens, heads,
// width]. The width is a multiple of 64, and the number of heads is even.
void cross_attend(const char *queries, const char *encodings, const char *key_weights,
                  const char *value_weights, const char *value_bias, char *out, char *wide,
                  float *results, int64_t windows, int64_t tokens, int64_t positions, int64_t heads,
                  int64_t width, int64_t type, int64_t threads) {
  const int64_t size = width / heads, rows = windows * tokens, count = tokens * heads;
  const int64_t head_bytes = size * BYTES(type), row_bytes = width * BYTES(type);
  const int64_t apart = count * (width + TRAILER);
#pragma omp parallel num_threads(threads)
  {
#pragma omp for collapse(2)
    for (int64_t head = 0; head < heads; head++)
      for (int64_t row = 0; row < rows; row++)
        BY_TYPE(widen, wide + (row * heads + head) * row_bytes,
                queries + (row * heads + head) * head_bytes, key_weights + head * size * row_bytes,
                size, width);
#pragma omp for schedule(guided)
    for (int64_t n = 0; n < windows * PARTS; n++) {
      const int64_t window = n / PARTS, start = positions * (n % PARTS) / PARTS;
      const int64_t stop = positions * (n % PARTS + 1) / PARTS;
      BY_TYPE(attend_part, wide + window * count * row_bytes,
              encodings + (window * positions + start) * row_bytes, results + n * apart, count,
              stop - start, width);
    }
#pragma omp for collapse(2) nowait
    for (int64_t head = 0; head < heads; head++)
      for (int64_t row = 0; row < rows; row++) {
        const int64_t query = row % tokens * heads + head;
        BY_TYPE(narrow, out + (row * heads + head) * head_bytes,
                results + row / tokens * PARTS * apart + query * (width + TRAILER), apart,
                value_weights + head * size * row_bytes, value_bias + head * head_bytes, size, width);
      }
  }
}
