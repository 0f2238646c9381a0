// What Python passes to the CPU kernels. library.py has the twin of Plan, and calls.py checks all that they describe.
#pragma once

#include <stdatomic.h>
#include <stdint.h>

// Raise it with any change to this interface, so that a stale build is refused.
enum { INTERFACE_VERSION = 2 };

enum operation { LINEAR, QUANTIZE, DEQUANTIZE };
enum instruction_set { AVX512, AVX2, NEON };
enum element { E2M1, E2M3, E3M2, E4M3, E5M2, INT8 };
enum dtype { FLOAT32, BFLOAT16, FLOAT16 };
enum status { DONE, OUT_OF_MEMORY };

// A packed matrix of `rows` x `length`, and a dense one of `tokens` x `length`. In a cast, tokens are rows.
typedef struct {
  int64_t operation, instruction_set, element, dtype;
  int64_t tokens, rows, length, block_size;
  int64_t dense_stride, data_stride, scale_stride;  // Of a row, in bytes.
  int64_t carry;                                    // As numerics/e8m0.py defines it.
} Plan;

// For one format and dtype. They are made from the specification in numerics/, by tables.py.
typedef struct {
  float fp4_values[256][16];      // By scale and code.
  uint8_t fp4_bytes[256][2][16];  // The low and the high bytes of those as bfloat16, or of NaN if that cannot hold one.
  float factors[256];  // By scale: what a float16 from `halves` is multiplied by, or NaN if that might saturate.
  float elements[256];
  float scales[256];
  float limit;     // The largest finite value of the dtype.
  float headroom;  // NVFP4's values and factors are this many times too small, so that no sum overflows early.
} Tables;

// libgomp's GOMP_parallel. Torch's own threads then do the work, where a second pool would spin against them.
typedef void Parallel(void (*work)(void *), void *argument, unsigned threads, unsigned flags);

typedef struct {
  Plan plan;
  const Tables *tables;
  char *dense;
  uint8_t *data, *scale;
  const float *tensor_scale;  // One for each row, or null.
  const char *bias;           // Or null.
  char *out;
  Parallel *parallel;  // Or null.
  int64_t threads;

  float *inputs;  // A matmul's dense matrix, as its kernel reads it.
  int64_t task_rows;
} Job;

typedef void Task(const Job *job, int64_t index);

// Runs each task once, on whichever thread is free. No result may depend on which, or on how the rows are shared out.
void mx_for_each(const Job *job, Task *task, int64_t count);

int mx_run_avx512(Job *job);
int mx_run_avx2(Job *job);
int mx_run_neon(Job *job);

#define EXPORT __attribute__((visibility("default")))

EXPORT int mx_interface_version(void);
EXPORT int mx_supports(int instruction_set);
EXPORT int mx_run(const Plan *plan, const Tables *tables, void *dense, void *data, void *scale,
                  const void *tensor_scale, const void *bias, void *out, Parallel *parallel, int threads);

static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Rows for each task: whole tiles of every height, at most `most`, and so that all the threads get as many tasks.
static inline int64_t rows_for_a_task(int64_t rows, int64_t most, int64_t threads) {
  int64_t tasks = ceil_div(ceil_div(rows, most), threads) * threads;
  return ceil_div(ceil_div(rows, tasks), 12) * 12;
}
