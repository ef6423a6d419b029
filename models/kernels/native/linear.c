// Float32 products on weights that are laid out in panels, with the bias and what follows fused.
//
// Weights that are exact in bfloat16 are stored so: a decode step then reads half as much memory.
#include "vector.h"

#define ROWS (LANES == 16 ? 12 : 6)  // as many as the registers hold
#define PANEL (2 * LANES)  // output features
#define DEPTH 768          // input features in one pass; ROWS of them stay in the first cache
#define BLOCK_BYTES (MAX(LANES, 8) << 15)  // of weights, which stay in the second cache while all rows pass
#define BAND 264  // rows in one task
#define FEW_ROWS 72
// Twelve rows have too many addresses for the registers, so they are copied to a fixed stride.
#define COPIES (ROWS > 6)
#define COPY_STRIDE (DEPTH + LANES)
#define SPAN_PANELS 6

int64_t panel_width(void) { return PANEL; }

// [outputs, inputs] to [panels, inputs, PANEL]. In bfloat16, a word holds features n and n + LANES.
void pack(const float *weight, void *packed, int64_t outputs, int64_t inputs, int64_t type,
          int64_t threads) {
#pragma omp parallel for num_threads(threads)
  for (int64_t first = 0; first < outputs; first += PANEL)
    for (int64_t n = 0; n < PANEL; n++)
      for (int64_t k = 0; k < inputs; k++) {
        float value = first + n < outputs ? weight[(first + n) * inputs + k] : 0;
        int64_t at = first * inputs + k * PANEL;
        if (type == FLOAT32) ((float *)packed)[at + n] = value;
        else ((uint16_t *)packed)[at + n % LANES * 2 + n / LANES] = narrowed(value);
      }
}

int64_t fits_bfloat16(const uint32_t *weight, int64_t count) {
  uint32_t bits = 0;
  for (int64_t n = 0; n < count; n++) bits |= weight[n];
  return !(bits & 0xffff);
}

typedef struct {
  const float *x, *bias;  // a bias is added in the first pass
  float *out;
  const char *weights, *ahead;  // `ahead` is what to fetch for the next tile that needs new weights
  int64_t inputs, outputs, depth, adds, finish;
} Tile;

INLINE void add_products(floats sums[ROWS][2], const float *x, int64_t stride, const char *weights,
                         const int rows, const int type) {
  floats low = AT(weights), high;
  if (type == FLOAT32) high = AT(weights + 4 * LANES);
  else high = (floats)((words)low & 0xffff0000), low = (floats)((words)low << 16);
  UNROLLED for (int r = 0; r < rows; r++) {
    floats factor = all(x[r * stride]);
    sums[r][0] += factor * low;
    sums[r][1] += factor * high;
    IN_ORDER(sums[r][0], sums[r][1]);
  }
}

INLINE void multiply(const Tile *t, const int rows, const int type) {
  floats sums[ROWS][2] = {0};
  const float *x = t->x, *end = x + t->depth;
  const int64_t stride = COPIES ? COPY_STRIDE : t->inputs, step = PANEL * BYTES(type);
  const char *weights = t->weights, *ahead = t->ahead;
  for (int r = 0; r < rows; r++) __builtin_prefetch(t->out + r * t->outputs, 1);
  for (; x + 4 <= end; x += 4, weights += 4 * step, ahead += 2 * step) {
    for (int n = 0; n < 2 * step; n += 64) __builtin_prefetch(ahead + n, 0, 2);
    UNROLLED for (int k = 0; k < 4; k++)
      add_products(sums, x + k, stride, weights + k * step, rows, type);
  }
  for (; x < end; x++, weights += step) add_products(sums, x, stride, weights, rows, type);
  UNROLLED for (int r = 0; r < rows; r++)
    UNROLLED for (int v = 0; v < 2; v++) {
      float *out = t->out + r * t->outputs + v * LANES;
      if (t->bias) sums[r][v] += AT(t->bias + v * LANES);
      if (t->adds) sums[r][v] += AT(out);
      AT(out) = sums[r][v];
    }
}

static void multiply_tile(const Tile *t, int64_t rows, int64_t type) {
#define CASE(count) \
  case count: type == FLOAT32 ? multiply(t, count, FLOAT32) : multiply(t, count, BFLOAT16); break;
  switch (rows) {
    CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6)
#if ROWS > 6
    CASE(7) CASE(8) CASE(9) CASE(10) CASE(11) CASE(12)
#endif
  }
  for (int64_t r = 0; r < rows && (t->finish == GELU_TANH || t->finish == GELU_ERF); r++)
    UNROLLED for (int v = 0; v < 2; v++) {
      float *out = t->out + r * t->outputs + v * LANES;
      AT(out) = gelu(AT(out), t->finish, FLOAT32);
    }
}

// `outputs` is a whole number of panels.
void linear(const float *x, const char *packed, const float *bias, float *out, int64_t rows,
            int64_t inputs, int64_t outputs, int64_t type, int64_t finish, int64_t threads) {
  const int64_t element = BYTES(type), panels = outputs / PANEL;
  const int64_t panel_bytes = inputs * PANEL * element;
  // With few rows, reading the weights is the work: a panel at a time, and the next one ahead.
  const int streams = rows <= FEW_ROWS;
  const int64_t widest = streams ? SPAN_PANELS : BLOCK_BYTES / (MIN(inputs, DEPTH) * PANEL * element);
  const int64_t span = PIECES(panels, threads * PIECES(panels, threads * widest));  // even shares
  const int64_t block = streams ? 1 : span, spans = PIECES(panels, span), bands = PIECES(rows, BAND);
  // Taken as they come, so that no core waits for one that another process has slowed.
#pragma omp parallel for num_threads(threads) schedule(dynamic)
  for (int64_t task = 0; task < spans * bands; task++) {
    static __thread float copies[COPIES ? FEW_ROWS * COPY_STRIDE : 1] __attribute__((aligned(64)));
    int64_t start = task % spans * span, stop = MIN(panels, start + span), top = task / spans * BAND;
    for (int64_t k = 0; k < inputs; k += DEPTH)
      for (int64_t first = start; first < stop; first += block)
        for (int64_t row = top; row < MIN(rows, top + BAND); row += ROWS) {
          int64_t depth = MIN(DEPTH, inputs - k), count = MIN(ROWS, rows - row);
          int64_t ahead = streams ? panel_bytes + row / ROWS % 2 * depth * PANEL * element / 2 : 0;
          float *copy = copies + (COPIES && streams ? row * COPY_STRIDE : 0);
          for (int64_t r = 0; COPIES && first == start && r < count; r++)
            load(copy + r * COPY_STRIDE, x, (row + r) * inputs + k, depth, FLOAT32);
          for (int64_t panel = first; panel < MIN(stop, first + block); panel++) {
            const char *weights = packed + panel * panel_bytes + k * PANEL * element;
            Tile tile = {
                .x = COPIES ? copy : x + row * inputs + k,
                .bias = bias && k == 0 ? bias + panel * PANEL : 0,
                .out = out + row * outputs + panel * PANEL,
                .weights = weights,
                .ahead = weights + ahead,
                .inputs = inputs,
                .outputs = outputs,
                .depth = depth,
                .adds = k > 0 || finish == ADDED,
                .finish = k + depth == inputs ? finish : PLAIN,
            };
            multiply_tile(&tile, count, type);
          }
        }
  }
}
