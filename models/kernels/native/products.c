// Linear layers in bfloat16 and int8, on weights in panels, with all that follows a product fused.
#include "dots.h"
#include "int8.h"

#define ROWS 6
#define VECTORS (LANES == 16 ? 4 : 2)  // with ROWS, as many sums as the registers hold
#define PANEL (VECTORS * LANES)        // output features
#define STEP (4 * PANEL)               // bytes: a word of weights for each of them
#define DEPTH 384                      // words of a row in one pass
#define STRIPS 32                      // of ROWS rows, in one task

#ifdef HAS_NARROW_SUMS
// Sums stay in 16 bits for a run of features, which takes two instructions for each word and not
// three. Rounding adds at most 0.5 to a root mean square. So by Cauchy and Schwarz, the products of
// half a run add up to at most 32 * 31.5 * 31.5 or 16 * 50.5 * 39.5, which fit. A pair's sum is at
// most 255 * 128, and so doesn't saturate.
#define INPUTS(run) ((Reach){127, 0, (run) == BLOCK ? 31 : 50, run})
#define WEIGHTS(run) ((Reach){127, 127, (run) == BLOCK ? 31 : 39, run})
#define IS_NARROW(type) ((type) == INT8)
#else
#define INPUTS(run) ((Reach){127, 0, 0, run})
#define WEIGHTS INPUTS
#define IS_NARROW(type) 0
#endif
// With narrow sums, each run of weights follows a word with the start of its sums.
#define STEPS(words, type, run) ((words) + (IS_NARROW(type) ? 4 * (words) / (run) : 0))

// What stays the same from call to call. In int8, `starts` undoes the 128 that inputs are raised by.
typedef struct {
  const char *weights;  // [panels, steps, PANEL]
  const float *bias, *scales, *starts;
  int64_t inputs, outputs, words, stored_type, run, type;
} Layer;

typedef struct {
  const Layer *layer;
  const char *x;
  const float *row_scales;
  void *out;
  int64_t finish;
} Product;

typedef struct {
  const char *x, *weights, *ahead;
  const float *starts;
  int64_t x_stride, start_stride, depth, ahead_step, run;
  float *sums;
} Tile;

int64_t product_width(void) { return PANEL; }
int64_t product_steps(int64_t words, int64_t type, int64_t run) { return STEPS(words, type, run); }
void weight_reach(Reach *reach, int64_t run) { *reach = WEIGHTS(run); }

// What the 128 of the inputs adds to the sum of one half of `count` words, with its sign turned.
static int32_t start_of(const uint32_t *raised, int64_t count, int half) {
  const uint8_t *bytes = (const uint8_t *)raised + 2 * half;
  int32_t sum = 0;
  for (int64_t k = 0; k < count; k++) sum += bytes[4 * k] + bytes[4 * k + 1] - 256;
  return -128 * sum;
}

// [outputs, words] to [panels, steps, PANEL]. Bytes come raised by 128, as `quantise` gives them.
void pack_words(const uint32_t *weight, uint32_t *packed, int32_t *starts, int64_t outputs,
                int64_t words, int64_t type, int64_t run, int64_t threads) {
  const uint32_t raised = type == INT8 ? 0x80808080 : 0;
  const int64_t steps = STEPS(words, type, run), run_words = run / 4;
#pragma omp parallel for num_threads(threads)
  for (int64_t first = 0; first < outputs; first += PANEL) {
    uint32_t *panel = packed + first * steps;
    if (outputs - first < PANEL) memset(panel, 0, steps * STEP);
    for (int64_t k = 0; k < words; k += run_words)
      for (int64_t n = 0; n < MIN(PANEL, outputs - first); n++) {
        const uint32_t *from = weight + (first + n) * words + k;
        uint32_t *to = panel + STEPS(k, type, run) * PANEL + n;
        if (type == INT8) {
          const int32_t low = start_of(from, run_words, 0), high = start_of(from, run_words, 1);
          if (IS_NARROW(type)) *to = (uint16_t)low | (uint32_t)high << 16, to += PANEL;
          else starts[first + n] += low + high;
        }
        for (int64_t at = 0; at < MIN(run_words, words - k); at++) to[at * PANEL] = from[at] ^ raised;
      }
  }
}

#ifdef HAS_NARROW_SUMS
INLINE void multiply_narrow(const Tile *t, const int rows) {
  const char *x = t->x, *ahead = t->ahead, *weights = t->weights;
  const int64_t stride = t->x_stride, ahead_step = t->ahead_step, run = t->run;
  float *const wide = t->sums;
  if (!t->start_stride) UNROLLED for (int n = 0; n < rows * VECTORS; n++) AT(wide + n * LANES) = all(0);
  for (const char *end = x + 4 * t->depth; x < end;) {
    words sums[ROWS][VECTORS];
    UNROLLED for (int r = 0; r < rows; r++)
      UNROLLED for (int v = 0; v < VECTORS; v++) sums[r][v] = loaded(weights + 4 * v * LANES);
    weights += STEP;
    __builtin_prefetch(ahead += ahead_step, 0, 2);
    _Pragma("GCC unroll 1") for (const char *stop = x + run; x < stop; weights += STEP, x += 4) {
      words lanes[VECTORS];
      __builtin_prefetch(ahead += ahead_step, 0, 2);
      UNROLLED for (int v = 0; v < VECTORS; v++) lanes[v] = WORDS_AT(weights + 4 * v * LANES);
      UNROLLED for (int r = 0; r < rows; r++) {
        words factor = repeated(x + r * stride);
        UNROLLED for (int v = 0; v < VECTORS; v++) sums[r][v] = narrow_dot(sums[r][v], factor, lanes[v]);
      }
    }
    UNROLLED for (int r = 0; r < rows; r++)
      UNROLLED for (int v = 0; v < VECTORS; v++)
        WORDS_AT(wide + r * PANEL + v * LANES) += (words)sum_of_halves(sums[r][v]);
    __asm__ volatile("" : : : "memory");  // or GCC would keep the wide sums in copies of its own
  }
}
#endif

INLINE void multiply(const Tile *t, const int rows, const int type) {
#ifdef HAS_NARROW_SUMS
  if (type == INT8) return multiply_narrow(t, rows);
#endif
  floats sums[ROWS][VECTORS];
  UNROLLED for (int r = 0; r < rows; r++)
    UNROLLED for (int v = 0; v < VECTORS; v++)
      sums[r][v] = AT(t->starts + r * t->start_stride + v * LANES);
  const char *x = t->x, *ahead = t->ahead, *end = t->weights + t->depth * STEP;
  const int64_t stride = t->x_stride, ahead_step = t->ahead_step;
  for (const char *weights = t->weights; weights < end; weights += STEP, x += 4) {
    words lanes[VECTORS];
    __builtin_prefetch(ahead += ahead_step, 0, 2);
    UNROLLED for (int v = 0; v < VECTORS; v++) lanes[v] = WORDS_AT(weights + 4 * v * LANES);
    UNROLLED for (int r = 0; r < rows; r++) {
      words factor = repeated(x + r * stride);
      UNROLLED for (int v = 0; v < VECTORS; v++) sums[r][v] = dot(sums[r][v], factor, lanes[v], type);
    }
  }
  UNROLLED for (int r = 0; r < rows; r++)
    UNROLLED for (int v = 0; v < VECTORS; v++) AT(t->sums + r * PANEL + v * LANES) = sums[r][v];
}

static __attribute__((noinline)) void multiply_tile(const Tile *t, int64_t rows, int64_t type) {
#define CASE(count) \
  case count: type == INT8 ? multiply(t, count, INT8) : multiply(t, count, BFLOAT16); break;
  switch (rows) { CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) }
}

// From the sums of some rows in one panel to their outputs.
INLINE void finish_as(const Product *p, const float *sums, int64_t row, int64_t rows, int64_t first,
                      const int finish, const int type) {
  const Layer layer = *p->layer;
  const int64_t count = MIN(PANEL, layer.outputs - first);
  for (int64_t r = 0; r < rows; r++) {
    char *out = (char *)p->out + ((row + r) * layer.outputs + first) * BYTES(type), spare[4 * PANEL];
    char *to = count == PANEL ? out : memcpy(spare, out, count * BYTES(type));
    floats values[VECTORS];
    UNROLLED for (int v = 0; v < VECTORS; v++) {
      const int64_t feature = first + v * LANES;
      values[v] = AT(sums + r * PANEL + v * LANES);
      if (layer.stored_type == INT8)
        values[v] = __builtin_convertvector((ints)values[v], floats) * p->row_scales[row + r] *
                        AT(layer.scales + feature) + AT(layer.bias + feature);
      if (finish == ADDED) values[v] += vector_at(to, v * LANES, type);
      else if (finish != PLAIN) values[v] = gelu(values[v], finish, type);
    }
    UNROLLED for (int v = 0; v < VECTORS; v += 2)
      store_two(to, v * LANES, values[v], values[v + 1], type);
    if (count < PANEL) memcpy(out, spare, count * BYTES(type));
  }
}

static void finish_tile(const Product *p, const float *sums, int64_t row, int64_t rows, int64_t first) {
#define FORM(finish)                                                                       \
  case finish:                                                                             \
    if (p->layer->type == FLOAT32) finish_as(p, sums, row, rows, first, finish, FLOAT32); \
    else finish_as(p, sums, row, rows, first, finish, BFLOAT16);                           \
    break;
  switch (p->finish) { FORM(PLAIN) FORM(GELU_TANH) FORM(GELU_ERF) FORM(ADDED) }
}

// One panel for the rows from `top` to `bottom`. While they pass over some weights, which stay in
// the second cache, each strip of them fetches its share of the weights that follow.
static void multiply_panel(const Product *p, int64_t panel, int64_t top, int64_t bottom) {
  static __thread float sums[STRIPS * ROWS * PANEL] __attribute__((aligned(64)));
  const Layer *layer = p->layer;
  const int64_t words = layer->words, first = panel * PANEL, strips = PIECES(bottom - top, ROWS);
  const int64_t depth = PIECES(words, PIECES(words, DEPTH) * BLOCK / 4) * BLOCK / 4;
  const int64_t element = BYTES(layer->type), type = layer->stored_type;
  for (int64_t k = 0; k < words; k += depth) {
    Tile tile = {.x_stride = 4 * words, .depth = MIN(depth, words - k), .run = layer->run};
    tile.weights = layer->weights + STEPS(panel * words + k, type, tile.run) * STEP;
    tile.ahead_step = PIECES(STEP, strips);
    tile.start_stride = k ? PANEL : 0;
    for (int64_t strip = 0; strip < strips; strip++) {
      const int64_t row = top + (bottom - top) * strip / strips;
      const int64_t rows = top + (bottom - top) * (strip + 1) / strips - row;
      const int is_last = k + depth >= words;
      tile.x = p->x + 4 * (row * words + k);
      tile.ahead = tile.weights + STEPS(tile.depth, type, tile.run) * (STEP + strip * tile.ahead_step);
      tile.sums = sums + (depth < words ? (row - top) * PANEL : 0);
      tile.starts = k ? tile.sums : layer->starts + first;
      for (int64_t r = 0; is_last && r < rows; r++)
        for (int64_t n = 0; n < PANEL * element; n += 64)
          __builtin_prefetch((char *)p->out + ((row + r) * layer->outputs + first) * element + n, 1);
      multiply_tile(&tile, rows, type);
      if (is_last) finish_tile(p, tile.sums, row, rows, first);
    }
  }
}

// In int8, `room` has space for a scale and `words` words for each row.
void product(const Layer *layer, const void *x, float *room, void *out, int64_t rows, int64_t finish,
             int64_t threads) {
  const int is_int8 = layer->stored_type == INT8;
  uint8_t *bytes = (uint8_t *)(room + PIECES(rows, 16) * 16);
  const Product p = {layer, is_int8 ? bytes : x, room, out, finish};
  const int64_t panels = PIECES(layer->outputs, PANEL), bands = PIECES(rows, STRIPS * ROWS);
  const int64_t band = PIECES(rows, MAX(bands, 1) * ROWS) * ROWS;
  const int64_t spans = MIN(panels, threads);
#pragma omp parallel num_threads(threads)
  {
    if (is_int8) {
#pragma omp for
      for (int64_t row = 0; row < rows; row++)
        quantise_row(x, row * layer->inputs, bytes + 4 * row * layer->words, room + row,
                     layer->inputs, INPUTS(layer->run), layer->type);
    }
    // Taken as they come, so that no core waits for one that another process has slowed.
#pragma omp for schedule(dynamic) nowait
    for (int64_t task = 0; task < bands * spans; task++) {
      const int64_t top = task / spans * band, span = task % spans;
      for (int64_t panel = panels * span / spans; panel < panels * (span + 1) / spans; panel++)
        if (top < rows) multiply_panel(&p, panel, top, MIN(rows, top + band));
    }
  }
}
