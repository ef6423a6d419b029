// Attention by blocks, with a running softmax. It reads keys and values where they lie.
//
// Queries run along the lanes, so keys need no transposing and the softmax no sum across lanes.
#include <math.h>

#include "vector.h"

#define KEYS 96      // in a block
#define QUERIES 384  // of a segment, at most, with all heads that share a KV head
#define MOST_SIZE 256
#define KEY_STEP (MOST_SIZE + 16)  // no power of two, which would crowd a few cache sets
#define ROWS 6
#define VECTORS (LANES == 16 ? 4 : 2)  // as many as the registers hold
#define TILE (VECTORS * LANES)
#define LOG2_E 1.44269504f  // scores are powers of two
#define NOTHING -1e30f  // the peak before any key

// Some query rows, and keys `start` to `stop` of the sequence with the blocks of row `table`.
typedef struct {
  int64_t first_row, row_count, table, start, stop, first_horizon, resumes;
} Segment;

typedef struct {
  const void *queries, *keys, *values;
  float *out, *log_sums;  // [rows, heads, size] and [rows, heads]; a later segment resumes them
  const float *scaling;   // the scores' scale, and their soft cap or zero
  const Segment *segments;
  const int64_t *levels;  // where each level's segments begin; within one, no row is there twice
  const int64_t *rows, *first_seen, *last_seen, *horizons;  // without these, every key is seen
  const int32_t *blocks;  // without blocks, a key's slot is its position
  int64_t level_count, table_width, block_tokens, query_stride, slot_stride;
  int64_t heads, kv_heads, size, type, threads;
} Call;

typedef struct {
  float keys[KEYS * KEY_STEP], values[KEYS * KEY_STEP], scores[KEYS * TILE];
  float queries[QUERIES * MOST_SIZE], out[QUERIES * MOST_SIZE], peaks[QUERIES], sums[QUERIES];
  int32_t first_seen[QUERIES], last_seen[QUERIES], horizons[KEYS];
  const char *coming[2 * KEYS];  // the next block's keys and values, yet to be fetched
  int64_t coming_count, key_bytes;
  float cap;
} __attribute__((aligned(64))) Scratch;

// They lie too far apart for the processor to foresee, so a few are fetched between products.
INLINE void fetch_some(Scratch *s, int64_t most) {
  for (; most && s->coming_count; most--) {
    const char *row = s->coming[--s->coming_count];
    for (int64_t n = 0; n < s->key_bytes; n += 64) __builtin_prefetch(row + n, 0, 2);
  }
}

INLINE floats capped(floats scores, float cap) {
  floats decay = two_to(magnitude(scores) * (-2 * LOG2_E / cap));
  floats size = cap * (1.0f - decay) / (1.0f + decay);
  return where(scores < 0, -size, size);
}

// sums[r][v] += left[r * row_step + n * step] * right[n][v], for n below `count`
INLINE void multiply(floats sums[ROWS][VECTORS], const float *left, int64_t row_step, int64_t step,
                     const float *right, int64_t count, const int rows, const int vectors) {
  for (int64_t n = 0; n < count; n++, left += step, right += TILE) {
    floats lanes[VECTORS];
    UNROLLED for (int v = 0; v < vectors; v++) lanes[v] = AT(right + v * LANES);
    UNROLLED for (int r = 0; r < rows; r++) {
      floats factor = all(left[r * row_step]);
      UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] += factor * lanes[v];
    }
  }
}

INLINE void add_values(Scratch *s, float *out, const floats *fading, int64_t feature, int64_t count,
                       const int rows, const int vectors) {
  floats sums[ROWS][VECTORS];
  UNROLLED for (int r = 0; r < rows; r++)
    UNROLLED for (int v = 0; v < vectors; v++)
      sums[r][v] = AT(out + (feature + r) * TILE + v * LANES) * fading[v];
  multiply(sums, s->values + feature, 1, KEY_STEP, s->scores, count, rows, vectors);
  UNROLLED for (int r = 0; r < rows; r++)
    UNROLLED for (int v = 0; v < vectors; v++)
      AT(out + (feature + r) * TILE + v * LANES) = sums[r][v];
}

// One tile of queries against the block of `count` keys that begins at position `start`.
INLINE void attend_tile(Scratch *s, int64_t first, int64_t start, int64_t count, int64_t size,
                        int masked, const int vectors) {
  float *queries = s->queries + first * size, *out = s->out + first * size;
  for (int64_t key = 0; key < count; key += ROWS) {
    floats sums[ROWS][VECTORS] = {0};
    fetch_some(s, 2);
    multiply(sums, s->keys + key * KEY_STEP, KEY_STEP, 1, queries, size, ROWS, vectors);
    UNROLLED for (int r = 0; r < ROWS; r++)
      UNROLLED for (int v = 0; v < vectors; v++)
        AT(s->scores + (key + r) * TILE + v * LANES) = sums[r][v];
  }
  for (int64_t key = 0; s->cap && key < count; key++)
    UNROLLED for (int v = 0; v < vectors; v++) {
      float *score = s->scores + key * TILE + v * LANES;
      AT(score) = capped(AT(score), s->cap);
    }
  for (int64_t key = 0; masked && key < count; key++)
    UNROLLED for (int v = 0; v < vectors; v++) {
      const int32_t position = start + key;
      ints from = (ints)AT(s->first_seen + first + v * LANES);
      ints to = (ints)AT(s->last_seen + first + v * LANES);
      ints seen = (from <= position) & (position <= to) & (to < s->horizons[key]);
      float *score = s->scores + key * TILE + v * LANES;
      AT(score) = where(seen, AT(score), all(2 * NOTHING));
    }
  floats peaks[VECTORS], fading[VECTORS], added[VECTORS] = {0};
  UNROLLED for (int v = 0; v < vectors; v++) peaks[v] = AT(s->peaks + first + v * LANES);
  for (int64_t key = 0; key < count; key++)
    UNROLLED for (int v = 0; v < vectors; v++)
      peaks[v] = larger(peaks[v], AT(s->scores + key * TILE + v * LANES));
  for (int64_t key = 0; key < count; key++)
    UNROLLED for (int v = 0; v < vectors; v++) {
      float *score = s->scores + key * TILE + v * LANES;
      added[v] += AT(score) = two_to(AT(score) - peaks[v]);
    }
  UNROLLED for (int v = 0; v < vectors; v++) {
    float *peak = s->peaks + first + v * LANES, *sum = s->sums + first + v * LANES;
    fading[v] = two_to(AT(peak) - peaks[v]);
    AT(peak) = peaks[v];
    AT(sum) = AT(sum) * fading[v] + added[v];
  }
  int64_t feature = 0;
  for (; feature + ROWS <= size; feature += ROWS)
    add_values(s, out, fading, feature, count, ROWS, vectors);
  if (size - feature == 4) add_values(s, out, fading, feature, count, 4, vectors);
  if (size - feature == 2) add_values(s, out, fading, feature, count, 2, vectors);
}

static void attend_tiles(Scratch *s, int64_t queries, int64_t start, int64_t count, int64_t size,
                         int has_horizons) {
  for (int64_t first = 0; first < queries; first += TILE) {
    int64_t width = MIN(TILE, queries - first), earliest = INT32_MAX, latest = 0, is_cut = 0;
    for (int64_t n = first; n < first + width; n++) {
      earliest = MIN(earliest, s->last_seen[n]);
      latest = MAX(latest, s->last_seen[n]);
      is_cut |= s->first_seen[n] > start;
    }
    int64_t seen = MIN(count, latest + 1 - start);
    int masked = has_horizons || is_cut || earliest < start + seen - 1;
    if (seen <= 0) continue;
    if (width <= LANES) attend_tile(s, first, start, seen, size, masked, 1);
    else attend_tile(s, first, start, seen, size, masked, VECTORS);
  }
}

// Too few queries to fill the lanes, as in a decode step: here the features run along them.
static void attend_one(Scratch *s, int64_t query, int64_t count, int64_t size) {
  float *asking = s->queries + query * size, *out = s->out + query * size, peak = s->peaks[query];
  for (int64_t key = 0; key < count; key++) {
    floats sum = {0};
    fetch_some(s, 1);
    for (int64_t n = 0; n < size; n += LANES)
      sum += AT(asking + n) * AT(s->keys + key * KEY_STEP + n);
    s->scores[key] = s->cap ? capped(all(total(sum)), s->cap)[0] : total(sum);
    peak = MAX(peak, s->scores[key]);
  }
  AT(s->scores + count) = all(2 * NOTHING);
  floats added = {0}, fading = two_to(all(s->peaks[query] - peak));
  for (int64_t key = 0; key < count; key += LANES)
    added += AT(s->scores + key) = two_to(AT(s->scores + key) - peak);
  s->peaks[query] = peak;
  s->sums[query] = s->sums[query] * fading[0] + total(added);
  for (int64_t n = 0; n < size; n += 4 * LANES) {
    floats sums[4];
    UNROLLED for (int v = 0; v < 4; v++) sums[v] = AT(out + n + v * LANES) * fading;
    for (int64_t key = 0; key < count; key++)
      UNROLLED for (int v = 0; v < 4; v++)
        sums[v] += s->scores[key] * AT(s->values + key * KEY_STEP + n + v * LANES);
    UNROLLED for (int v = 0; v < 4; v++) AT(out + n + v * LANES) = sums[v];
  }
}

INLINE int64_t offset_of(const Call *c, const Segment *segment, int64_t kv_head, uint32_t position) {
  uint32_t tokens = c->block_tokens;
  int64_t slot = position;
  if (c->blocks)
    slot = (int64_t)c->blocks[segment->table * c->table_width + position / tokens] * tokens +
           position % tokens;
  return slot * c->slot_stride + kv_head * c->size;
}

static void load_block(Scratch *s, const Call *c, const Segment *segment, int64_t kv_head,
                       int64_t start, int64_t count) {
  const int64_t element = BYTES(c->type);
  s->coming_count = 0, s->key_bytes = c->size * element;
  for (int64_t next = MIN(start + 2 * KEYS, segment->stop) - 1; next >= start + KEYS; next--) {
    int64_t offset = offset_of(c, segment, kv_head, next) * element;
    s->coming[s->coming_count++] = (const char *)c->keys + offset;
    s->coming[s->coming_count++] = (const char *)c->values + offset;
  }
  for (int64_t key = 0; key < count; key++) {
    int64_t position = start + key, offset = offset_of(c, segment, kv_head, position);
    load(s->keys + key * KEY_STEP, c->keys, offset, c->size, c->type);
    load(s->values + key * KEY_STEP, c->values, offset, c->size, c->type);
    s->horizons[key] =
        segment->first_horizon < 0 ? INT32_MAX : c->horizons[segment->first_horizon + position];
  }
  memset(s->keys + count * KEY_STEP, 0, (KEYS - count) % ROWS * KEY_STEP * sizeof(float));
}

static void attend_segment(Scratch *s, const Call *c, const Segment *segment, int64_t kv_head) {
  const int64_t size = c->size, group = c->heads / c->kv_heads, *rows = c->rows + segment->first_row;
  const int64_t queries = segment->row_count * group, padded = (queries + TILE - 1) / TILE * TILE;
  const int singly = segment->row_count == 1 && segment->first_horizon < 0 &&
                     2 * group <= LANES && size % (4 * LANES) == 0;
  const int64_t step = singly ? 1 : TILE;  // between a query's features
  const float scale = LOG2_E * c->scaling[0];
  int64_t first_key = segment->stop;  // that any of the rows sees
  s->cap = LOG2_E * c->scaling[1];
  float features[MOST_SIZE] = {0};
  for (int64_t n = 0; n < (singly ? queries : padded); n++) {
    int64_t later = rows[MIN(n / group + 8, segment->row_count - 1)] * c->query_stride;
    for (int64_t f = 0; f < size; f += 16)
      __builtin_prefetch((const char *)c->queries +
                         (later + (kv_head * group + n % group) * size + f) * BYTES(c->type));
    // Spare lanes repeat the last query.
    int64_t own = MIN(n, queries - 1), row = rows[own / group], head = kv_head * group + own % group;
    int64_t at = n / step * step * size + n % step, result = row * c->heads + head;
    load(features, c->queries, row * c->query_stride + head * size, size, c->type);
    for (int64_t f = 0; f < size; f++) s->queries[at + f * step] = features[f] * scale;
    for (int64_t f = 0; f < size; f++)
      s->out[at + f * step] = segment->resumes ? c->out[result * size + f] : 0;
    s->peaks[n] = segment->resumes ? c->log_sums[result] : NOTHING;
    s->sums[n] = segment->resumes;
    s->first_seen[n] = c->first_seen ? c->first_seen[row] : 0;
    s->last_seen[n] = c->last_seen ? c->last_seen[row] : INT32_MAX - 1;
    first_key = MIN(first_key, MAX(segment->start, s->first_seen[n]));
  }
  for (int64_t start = first_key; start < segment->stop; start += KEYS) {
    int64_t count = MIN(KEYS, segment->stop - start);
    load_block(s, c, segment, kv_head, start, count);
    if (singly) for (int64_t n = 0; n < queries; n++) attend_one(s, n, count, size);
    else attend_tiles(s, queries, start, count, size, segment->first_horizon >= 0);
  }
  for (int64_t n = 0; n < queries; n++) {
    if (s->sums[n] == 0) s->sums[n] = 1;  // a window that ends past the segment left it no key
    int64_t result = rows[n / group] * c->heads + kv_head * group + n % group;
    float *out = s->out + n / step * step * size + n % step, share = 1 / s->sums[n];
    for (int64_t f = 0; f < size; f++) c->out[result * size + f] = out[f * step] * share;
    c->log_sums[result] = s->peaks[n] + log2f(s->sums[n]);
  }
}

void attend(const Call *c) {
#pragma omp parallel num_threads(c->threads)
  {
    static __thread Scratch scratch;
    for (int64_t level = 0; level < c->level_count; level++) {
#pragma omp for schedule(dynamic)
      for (int64_t n = c->levels[level] * c->kv_heads; n < c->levels[level + 1] * c->kv_heads; n++)
        attend_segment(&scratch, c, c->segments + n / c->kv_heads, n % c->kv_heads);
    }
  }
}
