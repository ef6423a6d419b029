// What the two forms of attention share: for tiles of queries, and for a single row.
#pragma once
#include <math.h>

#include "vector.h"

#define KEYS 96      // in a block
#define QUERIES 384  // of a segment, at most, with all heads that share a KV head
#define MOST_SIZE 256
#define KEY_STEP (MOST_SIZE + 16)  // no power of two, which would crowd a few cache sets
#define VECTORS (LANES == 16 ? 4 : 2)  // as many as the registers hold
#define TILE (VECTORS * LANES)
#define LOG2_E 1.44269504f  // scores are powers of two
#define NOTHING -1e30f      // the peak before any key

// Some query rows, and keys `start` to `stop` of the sequence with the blocks of row `table`.
typedef struct {
  int64_t first_row, row_count, table, start, stop, first_horizon, resumes;
} Segment;

typedef struct {
  const void *queries, *keys, *values;
  void *out;             // [rows, heads, size]; in floats where a later segment resumes it
  float *log_sums;       // [rows, heads]
  const float *scaling;  // the scores' scale, and their soft cap or zero
  const Segment *segments;
  const int64_t *levels;  // where each level's segments begin; within one, no row is there twice
  const int64_t *rows, *first_seen, *last_seen, *horizons;  // without these, every key is seen
  const int32_t *blocks;  // without blocks, a key's slot is its position
  int64_t level_count, table_width, block_tokens, query_stride, slot_stride;
  int64_t heads, kv_heads, size, type, out_type, threads;
  int64_t in_int16;  // only for float32 data, with every key seen and no soft cap
} Call;

typedef struct {
  float keys[KEYS * KEY_STEP], values[KEYS * KEY_STEP], scores[KEYS * TILE];
  float queries[QUERIES * MOST_SIZE], out[QUERIES * MOST_SIZE], peaks[QUERIES], sums[QUERIES];
  int32_t first_seen[QUERIES], last_seen[QUERIES], horizons[KEYS];
  const char *coming[2 * KEYS];  // the next block's keys and values, yet to be fetched
  int64_t coming_count, key_bytes;
  float cap;
  float query_steps[QUERIES];  // in int16: what a difference of one stands for
} __attribute__((aligned(64))) Scratch;

void attend_segment(Scratch *s, const Call *c, const Segment *segment, int64_t kv_head);
void round_queries(Scratch *s, int64_t count, int64_t size);
void attend_in_int16(Scratch *s, const Call *c, int64_t queries, int64_t count);

INLINE floats capped(floats scores, float cap) {
  floats decay = two_to(magnitude(scores) * (-2 * LOG2_E / cap));
  floats size = cap * (1.0f - decay) / (1.0f + decay);
  return where(scores < 0, -size, size);
}

INLINE int64_t offset_of(const Call *c, const Segment *segment, int64_t kv_head, uint32_t position) {
  uint32_t tokens = c->block_tokens;
  int64_t slot = position;
  if (c->blocks)
    slot = (int64_t)c->blocks[segment->table * c->table_width + position / tokens] * tokens +
           position % tokens;
  return slot * c->slot_stride + kv_head * c->size;
}

// Writes a query's result, whose features lie `step` apart.
INLINE void finish(Scratch *s, const Call *c, int64_t query, int64_t result, const float *out,
                   const int64_t step) {
  float sum = s->sums[query] ? s->sums[query] : 1;  // a window may leave it no key in a segment
  float share = 1 / sum, features[MOST_SIZE];
  for (int64_t f = 0; f < c->size; f++) features[f] = out[f * step] * share;
  store(c->out, result * c->size, features, c->size, c->out_type);
  c->log_sums[result] = s->peaks[query] + log2f(sum);
}
