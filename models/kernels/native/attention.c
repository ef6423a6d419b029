// Attention by blocks, with a running softmax. It reads keys and values where they lie.
//
// This file hands out the segments, and computes those of a single row.
#include "attention.h"

#define SINGLE_KEYS 16  // in a block
#define FEW 4           // of a row's queries at once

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
      s->out[head * size + f] = segment->resumes ? ((float *)c->out)[result * size + f] : 0;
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
