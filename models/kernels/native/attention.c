// Attention by blocks, with a running softmax. It reads keys and values where they lie.
//
// Queries run along the lanes, so keys need no transposing and the softmax no sum across lanes.
#include <math.h>

#include "vector.h"

#define KEYS 96      // in a block
#define SINGLE_KEYS 16  // in a block, for a single row
#define FEW 4           // of a single row's queries at once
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

INLINE int64_t offset_of(const Call *c, const Segment *segment, int64_t kv_head, uint32_t position) {
  uint32_t tokens = c->block_tokens;
  int64_t slot = position;
  if (c->blocks)
    slot = (int64_t)c->blocks[segment->table * c->table_width + position / tokens] * tokens +
           position % tokens;
  return slot * c->slot_stride + kv_head * c->size;
}

INLINE void plan_fetch(Scratch *s, const Call *c, int64_t offset) {
  s->coming[s->coming_count++] = (const char *)c->values + offset * BYTES(c->type);
  s->coming[s->coming_count++] = (const char *)c->keys + offset * BYTES(c->type);
}

// Writes a query's result, whose features lie `step` apart.
INLINE void finish(Scratch *s, const Call *c, int64_t query, int64_t result, const float *out,
                   const int64_t step) {
  float sum = s->sums[query] ? s->sums[query] : 1;  // a window may leave it no key in a segment
  float share = 1 / sum;
  for (int64_t f = 0; f < c->size; f++) c->out[result * c->size + f] = out[f * step] * share;
  c->log_sums[result] = s->peaks[query] + log2f(sum);
}

static void load_block(Scratch *s, const Call *c, const Segment *segment, int64_t kv_head,
                       int64_t start, int64_t count) {
  s->coming_count = 0, s->key_bytes = c->size * BYTES(c->type);
  for (int64_t next = MIN(start + 2 * KEYS, segment->stop) - 1; next >= start + KEYS; next--)
    plan_fetch(s, c, offset_of(c, segment, kv_head, next));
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
  const float scale = LOG2_E * c->scaling[0];
  int64_t first_key = segment->stop;  // that any of the rows sees
  float features[MOST_SIZE] = {0};
  for (int64_t n = 0; n < padded; n++) {
    int64_t later = rows[MIN(n / group + 8, segment->row_count - 1)] * c->query_stride;
    for (int64_t f = 0; f < size; f += 16)
      __builtin_prefetch((const char *)c->queries +
                         (later + (kv_head * group + n % group) * size + f) * BYTES(c->type));
    // Spare lanes repeat the last query.
    int64_t own = MIN(n, queries - 1), row = rows[own / group], head = kv_head * group + own % group;
    int64_t at = n / TILE * TILE * size + n % TILE, result = row * c->heads + head;
    load(features, c->queries, row * c->query_stride + head * size, size, c->type);
    for (int64_t f = 0; f < size; f++) s->queries[at + f * TILE] = features[f] * scale;
    for (int64_t f = 0; f < size; f++)
      s->out[at + f * TILE] = segment->resumes ? c->out[result * size + f] : 0;
    s->peaks[n] = segment->resumes ? c->log_sums[result] : NOTHING;
    s->sums[n] = segment->resumes;
    s->first_seen[n] = c->first_seen ? c->first_seen[row] : 0;
    s->last_seen[n] = c->last_seen ? c->last_seen[row] : INT32_MAX - 1;
    first_key = MIN(first_key, MAX(segment->start, s->first_seen[n]));
  }
  for (int64_t start = first_key; start < segment->stop; start += KEYS) {
    int64_t count = MIN(KEYS, segment->stop - start);
    load_block(s, c, segment, kv_head, start, count);
    attend_tiles(s, queries, start, count, size, segment->first_horizon >= 0);
  }
  for (int64_t n = 0; n < queries; n++)
    finish(s, c, n, rows[n / group] * c->heads + kv_head * group + n % group,
           s->out + n / TILE * TILE * size + n % TILE, TILE);
}

// A decode step's row has too few queries to fill the lanes, so here the features run along them.
static int is_single(const Call *c, const Segment *segment) {
  return segment->row_count == 1 && segment->first_horizon < 0 && c->size % (2 * LANES) == 0 &&
         c->heads <= 8 * c->kv_heads && c->heads <= QUERIES;
}

// Some queries of one KV head against `count` slots. After SINGLE_KEYS slots follow the next
// block's, each of whose lines is fetched as its counterpart is read.
INLINE void attend_few(Scratch *s, const Call *c, int64_t head, const int64_t *slots, int64_t count,
                       const int heads, const int type) {
  const int64_t size = c->size, offset = head / (c->heads / c->kv_heads) * size * BYTES(type);
  const char *keys = (const char *)c->keys + offset, *values = (const char *)c->values + offset;
  const float *asking = s->queries + head * size;
  float scores[FEW][SINGLE_KEYS + LANES], *out = s->out + head * size, fading[FEW];
  for (int64_t key = 0; key < count; key++) {
    floats sums[FEW][2] = {0};
    for (int64_t n = 0; n < size; n += 2 * LANES)
      UNROLLED for (int v = 0; v < 2; v++) {
        const int64_t feature = n + v * LANES;
        if (v * LANES * BYTES(type) % 64 == 0)
          __builtin_prefetch(keys + (slots[key + SINGLE_KEYS] + feature) * BYTES(type), 0, 2);
        floats stored = vector_at(keys, slots[key] + feature, type);
        UNROLLED for (int h = 0; h < heads; h++) sums[h][v] += AT(asking + h * size + feature) * stored;
      }
    UNROLLED for (int h = 0; h < heads; h++) scores[h][key] = total(sums[h][0] + sums[h][1]);
  }
  UNROLLED for (int h = 0; h < heads; h++) {
    float peak = s->peaks[head + h];
    AT(scores[h] + count) = all(0);
    for (int64_t key = 0; s->cap && key < count; key += LANES)
      AT(scores[h] + key) = capped(AT(scores[h] + key), s->cap);
    for (int64_t key = 0; key < count; key++) peak = MAX(peak, scores[h][key]);
    AT(scores[h] + count) = all(2 * NOTHING);
    floats added = {0};
    for (int64_t key = 0; key < count; key += LANES)
      added += AT(scores[h] + key) = two_to(AT(scores[h] + key) - peak);
    fading[h] = two_to(all(s->peaks[head + h] - peak))[0];
    s->peaks[head + h] = peak;
    s->sums[head + h] = s->sums[head + h] * fading[h] + total(added);
  }
  for (int64_t n = 0; n < size; n += 2 * LANES) {
    floats sums[FEW][2];
    UNROLLED for (int h = 0; h < heads; h++)
      UNROLLED for (int v = 0; v < 2; v++) sums[h][v] = AT(out + h * size + n + v * LANES) * fading[h];
    for (int64_t key = 0; key < count; key++)
      UNROLLED for (int v = 0; v < 2; v++) {
        const int64_t feature = n + v * LANES;
        if (v * LANES * BYTES(type) % 64 == 0)
          __builtin_prefetch(values + (slots[key + SINGLE_KEYS] + feature) * BYTES(type), 0, 2);
        floats stored = vector_at(values, slots[key] + feature, type);
        UNROLLED for (int h = 0; h < heads; h++) sums[h][v] += scores[h][key] * stored;
      }
    UNROLLED for (int h = 0; h < heads; h++)
      UNROLLED for (int v = 0; v < 2; v++) AT(out + h * size + n + v * LANES) = sums[h][v];
  }
}

static void attend_group(Scratch *s, const Call *c, int64_t kv_head, const int64_t *slots,
                         int64_t count) {
  const int64_t group = c->heads / c->kv_heads, stop = (kv_head + 1) * group;
#define CASE(heads)                                                         \
  case heads:                                                               \
    if (c->type == FLOAT32) attend_few(s, c, head, slots, count, heads, FLOAT32); \
    else attend_few(s, c, head, slots, count, heads, BFLOAT16);             \
    break;
  for (int64_t head = kv_head * group; head < stop; head += FEW)
    switch (MIN(FEW, stop - head)) { CASE(1) CASE(2) CASE(3) CASE(4) }
}

// Reading the KV is the work. Heads lie side by side in a slot, so several are read at once.
static void attend_single(Scratch *s, const Call *c, const Segment *segment, int64_t kv_head,
                          int64_t kv_count) {
  const int64_t size = c->size, group = c->heads / c->kv_heads;
  const int64_t row = c->rows[segment->first_row], stop = segment->stop;
  const int64_t first = kv_head * group, last = first + kv_count * group;
  for (int64_t head = first; head < last; head++) {
    const int64_t result = row * c->heads + head;
    load(s->queries + head * size, c->queries, row * c->query_stride + head * size, size, c->type);
    for (int64_t f = 0; f < size; f++) {
      s->queries[head * size + f] *= LOG2_E * c->scaling[0];
      s->out[head * size + f] = segment->resumes ? c->out[result * size + f] : 0;
    }
    s->peaks[head] = segment->resumes ? c->log_sums[result] : NOTHING;
    s->sums[head] = segment->resumes;
  }
  int64_t start = MAX(segment->start, c->first_seen ? c->first_seen[row] : 0);
  for (; start < stop; start += SINGLE_KEYS) {
    int64_t slots[2 * SINGLE_KEYS], count = MIN(SINGLE_KEYS, stop - start);
    for (int64_t key = 0; key < 2 * SINGLE_KEYS; key++)
      slots[key] = offset_of(c, segment, 0, MIN(start + key, stop - 1));
    for (int64_t n = 0; n < kv_count; n++) attend_group(s, c, kv_head + n, slots, count);
  }
  for (int64_t head = first; head < last; head++)
    finish(s, c, head, row * c->heads + head, s->out + head * size, 1);
}

void attend(const Call *c) {
#pragma omp parallel num_threads(c->threads)
  {
    static __thread Scratch scratch;
    scratch.cap = LOG2_E * c->scaling[1];
    for (int64_t level = 0; level < c->level_count; level++) {
      const int64_t first = c->levels[level], last = c->levels[level + 1];
      const int has_plenty = last - first >= 2 * c->threads;
#pragma omp for schedule(dynamic)
      for (int64_t n = first * c->kv_heads; n < last * c->kv_heads; n++) {
        const Segment *segment = c->segments + n / c->kv_heads;
        const int64_t kv_head = n % c->kv_heads;
        if (!is_single(c, segment)) attend_segment(&scratch, c, segment, kv_head);
        else if (!has_plenty) attend_single(&scratch, c, segment, kv_head, 1);
        else if (kv_head == 0) attend_single(&scratch, c, segment, 0, c->kv_heads);
      }
    }
  }
}
