// Attention for segments of many queries, a tile of them at a time.
//
// Queries run along the lanes, so keys need no transposing and the softmax no sum across lanes.
// Where the processor has them, bfloat16 data takes bfloat16 dot products. Its words then hold two
// features of a key or a query, and two keys' values or probabilities.
#include "tiles.h"

#define HIDDEN -3e38f  // a masked score, which stays below NOTHING when it is scaled
#if defined(HAS_BFLOAT16) || defined(EMULATES_BFLOAT16)
#define TAKES_PAIRS(type) ((type) == BFLOAT16)
#else
#define TAKES_PAIRS(type) 0
#endif

INLINE void mask(Scratch *s, int64_t first, int64_t start, int64_t count, const int vectors) {
  for (int64_t key = 0; key < count; key++)
    UNROLLED for (int v = 0; v < vectors; v++) {
      const int32_t position = start + key;
      ints from = (ints)AT(s->first_seen + first + v * LANES);
      ints to = (ints)AT(s->last_seen + first + v * LANES);
      ints seen = (from <= position) & (position <= to) & (to < s->horizons[key]);
      float *score = s->scores + key * TILE + v * LANES;
      AT(score) = where(seen, AT(score), all(HIDDEN));
    }
}

// Turns the scores into probabilities, and gives the factor by which earlier ones have faded.
INLINE void soften(Scratch *s, floats fading[VECTORS], int64_t first, int64_t count, float scale,
                   const int vectors, const int type) {
  floats peaks[VECTORS], added[VECTORS] = {0};
  UNROLLED for (int v = 0; v < vectors; v++) peaks[v] = all(HIDDEN);
  for (int64_t key = 0; key < count; key++)
    UNROLLED for (int v = 0; v < vectors; v++)
      peaks[v] = larger(peaks[v], AT(s->scores + key * TILE + v * LANES));
  UNROLLED for (int v = 0; v < vectors; v++) {
    peaks[v] = larger(AT(s->peaks + first + v * LANES), peaks[v] * scale);
    if (type == BFLOAT16 && count % 2) AT(s->scores + count * TILE + v * LANES) = all(HIDDEN);
  }
  for (int64_t key = 0; key < count; key += IN_A_WORD(type))
    UNROLLED for (int v = 0; v < vectors; v++) {
      float *score = s->scores + key * TILE + v * LANES;
      floats share = two_to_for(AT(score) * scale - peaks[v], type);
      if (type == FLOAT32) {
        added[v] += AT(score) = share;
        continue;
      }
      // Cut off and not rounded. They are summed after the cut, so its bias cancels.
      floats next = two_to_for(AT(score + TILE) * scale - peaks[v], type);
      words pair = (words)share >> 16 | ((words)next & 0xffff0000), ones = 0x3f803f80 + (words){0};
      WORDS_AT(s->scores + key / 2 * TILE + v * LANES) = pair;
      added[v] = dot(added[v], pair, ones, BFLOAT16);
    }
  UNROLLED for (int v = 0; v < vectors; v++) {
    float *peak = s->peaks + first + v * LANES, *sum = s->sums + first + v * LANES;
    fading[v] = two_to(AT(peak) - peaks[v]);
    AT(peak) = peaks[v];
    AT(sum) = AT(sum) * fading[v] + added[v];
  }
}

INLINE void add_values(Scratch *s, float *out, const floats *fading, int64_t feature, int64_t count,
                       const int rows, const int vectors, const int type) {
  floats sums[ROWS][VECTORS];
  UNROLLED for (int r = 0; r < rows; r++)
    UNROLLED for (int v = 0; v < vectors; v++)
      sums[r][v] = AT(out + (feature + r) * TILE + v * LANES) * fading[v];
  multiply(sums, s->values + feature, 1, KEY_STEP, s->scores, PIECES(count, IN_A_WORD(type)), rows,
           vectors, type);
  UNROLLED for (int r = 0; r < rows; r++)
    UNROLLED for (int v = 0; v < vectors; v++)
      AT(out + (feature + r) * TILE + v * LANES) = sums[r][v];
}

// One tile of queries against the block of `count` keys that begins at position `start`.
INLINE void attend_tile(Scratch *s, const Call *c, int64_t first, int64_t start, int64_t count,
                        int masked, const int vectors, const int type) {
  const int64_t size = c->size;
  float *queries = s->queries + first * size, *out = s->out + first * size;
  score(s, queries, count, size, vectors, type);
  for (int64_t key = 0; s->cap && key < count; key++)
    UNROLLED for (int v = 0; v < vectors; v++) {
      float *score = s->scores + key * TILE + v * LANES;
      AT(score) = capped(AT(score), c->scaling[1] / c->scaling[0]);
    }
  if (masked) mask(s, first, start, count, vectors);
  floats fading[VECTORS];
  soften(s, fading, first, count, LOG2_E * c->scaling[0], vectors, type);
  int64_t feature = 0;
  for (; feature + ROWS <= size; feature += ROWS)
    add_values(s, out, fading, feature, count, ROWS, vectors, type);
  if (size - feature == 4) add_values(s, out, fading, feature, count, 4, vectors, type);
  if (size - feature == 2) add_values(s, out, fading, feature, count, 2, vectors, type);
}

static void attend_tiles(Scratch *s, const Call *c, int64_t queries, int64_t start, int64_t count,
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
    if (TAKES_PAIRS(c->type)) {
      if (width <= LANES) attend_tile(s, c, first, start, seen, masked, 1, BFLOAT16);
      else attend_tile(s, c, first, start, seen, masked, VECTORS, BFLOAT16);
    } else {
      if (width <= LANES) attend_tile(s, c, first, start, seen, masked, 1, FLOAT32);
      else attend_tile(s, c, first, start, seen, masked, VECTORS, FLOAT32);
    }
  }
}

INLINE void plan_fetch(Scratch *s, const Call *c, int64_t offset) {
  s->coming[s->coming_count++] = (const char *)c->values + offset * BYTES(c->type);
  s->coming[s->coming_count++] = (const char *)c->keys + offset * BYTES(c->type);
}

// A key or a query, as the words that the scores' dot products take.
INLINE void load_words(float *to, const Call *c, const void *from, int64_t start) {
  if (TAKES_PAIRS(c->type)) load(to, (const uint16_t *)from + start, 0, c->size / 2, FLOAT32);
  else load(to, from, start, c->size, c->type);
}

// The first of two keys takes the low half of each word, and the second the high half.
INLINE void load_value_halves(float *to, const Call *c, int64_t start, int is_second) {
  const uint16_t *from = (const uint16_t *)c->values + start;
  stored_word *restrict pairs = (stored_word *)to;
  int64_t n = 0;
  for (; n + LANES <= c->size; n += LANES) {
    words halves = (words)vector_at(from, n, BFLOAT16);
    if (is_second) WORDS_AT(to + n) |= halves;
    else WORDS_AT(to + n) = halves >> 16;
  }
  for (; n < c->size; n++) pairs[n] = is_second ? pairs[n] | (uint32_t)from[n] << 16 : from[n];
}

static void load_block(Scratch *s, const Call *c, const Segment *segment, int64_t kv_head,
                       int64_t start, int64_t count) {
  s->coming_count = 0, s->key_bytes = c->size * BYTES(c->type);
  for (int64_t next = MIN(start + 2 * KEYS, segment->stop) - 1; next >= start + KEYS; next--)
    plan_fetch(s, c, offset_of(c, segment, kv_head, next));
  for (int64_t key = 0; key < count; key++) {
    int64_t position = start + key, offset = offset_of(c, segment, kv_head, position);
    load_words(s->keys + key * KEY_STEP, c, c->keys, offset);
    if (TAKES_PAIRS(c->type)) load_value_halves(s->values + key / 2 * KEY_STEP, c, offset, key % 2);
    else load(s->values + key * KEY_STEP, c->values, offset, c->size, c->type);
    s->horizons[key] =
        segment->first_horizon < 0 ? INT32_MAX : c->horizons[segment->first_horizon + position];
  }
  memset(s->keys + count * KEY_STEP, 0, (KEYS - count) % ROWS * KEY_STEP * sizeof(float));
}

void attend_segment(Scratch *s, const Call *c, const Segment *segment, int64_t kv_head) {
  const int64_t size = c->size, group = c->heads / c->kv_heads, *rows = c->rows + segment->first_row;
  const int64_t queries = segment->row_count * group, padded = PIECES(queries, TILE) * TILE;
  const int64_t query_words = TAKES_PAIRS(c->type) ? size / 2 : size;
  int64_t first_key = segment->stop;  // that any of the rows sees
  float features[MOST_SIZE] = {0};
  memset(s->out, 0, padded * size * sizeof(float));
  for (int64_t n = 0; n < padded; n++) {
    int64_t later = rows[MIN(n / group + 8, segment->row_count - 1)] * c->query_stride;
    for (int64_t f = 0; f < size; f += 16)
      __builtin_prefetch((const char *)c->queries +
                         (later + (kv_head * group + n % group) * size + f) * BYTES(c->type));
    // Spare lanes repeat the last query.
    int64_t own = MIN(n, queries - 1), row = rows[own / group], head = kv_head * group + own % group;
    int64_t at = n / TILE * TILE * size + n % TILE, result = row * c->heads + head;
    load_words(features, c, c->queries, row * c->query_stride + head * size);
    for (int64_t f = 0; f < query_words; f++) s->queries[at + f * TILE] = features[f];
    for (int64_t f = 0; segment->resumes && f < size; f++)
      s->out[at + f * TILE] = ((float *)c->out)[result * size + f];
    s->peaks[n] = segment->resumes ? c->log_sums[result] : NOTHING;
    s->sums[n] = segment->resumes;
    s->first_seen[n] = c->first_seen ? c->first_seen[row] : 0;
    s->last_seen[n] = c->last_seen ? c->last_seen[row] : INT32_MAX - 1;
    first_key = MIN(first_key, MAX(segment->start, s->first_seen[n]));
  }
  if (c->in_int16) round_queries(s, padded, size);
  for (int64_t start = first_key; start < segment->stop; start += KEYS) {
    int64_t count = MIN(KEYS, segment->stop - start);
    load_block(s, c, segment, kv_head, start, count);
    if (c->in_int16) attend_in_int16(s, c, queries, count);
    else attend_tiles(s, c, queries, start, count, segment->first_horizon >= 0);
  }
  for (int64_t n = 0; n < queries; n++)
    finish(s, c, n, rows[n / group] * c->heads + kv_head * group + n % group,
           s->out + n / TILE * TILE * size + n % TILE, TILE);
}
