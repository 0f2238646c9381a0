// The library's three functions, and the sharing of tasks among threads.
#include "mx.h"

// Below this many multiplications, waking a thread takes longer than it saves.
enum { LEAST_WORK_FOR_THREADS = 1 << 16 };

int mx_interface_version(void) { return INTERFACE_VERSION; }

int mx_supports(int instruction_set) {
#if defined(__x86_64__)
  int avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  int avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
               __builtin_cpu_supports("avx512vl");
  return instruction_set == AVX512 ? avx512 : instruction_set == AVX2 && avx2;
#elif defined(__aarch64__) && __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
  return instruction_set == NEON;
#else
  (void)instruction_set;
  return 0;
#endif
}

int mx_run(const Plan *plan, const Tables *tables, void *dense, void *data, void *scale, const void *tensor_scale,
           const void *bias, void *out, Parallel *parallel, int threads) {
  double work = (double)plan->rows * (double)plan->length * (double)(plan->operation == LINEAR ? plan->tokens : 1);
  if (!parallel || work < (double)LEAST_WORK_FOR_THREADS) threads = 1;
  Job job = {*plan, tables, dense, data, scale, tensor_scale, bias, out, parallel, threads, 0, 0};
#if defined(__x86_64__)
  return plan->instruction_set == AVX512 ? mx_run_avx512(&job) : mx_run_avx2(&job);
#elif defined(__aarch64__)
  return mx_run_neon(&job);
#else
  (void)job;
  __builtin_trap();
#endif
}

typedef struct {
  const Job *job;
  Task *task;
  int64_t count;
  _Atomic int64_t next;
} Queue;

// A thread's floating-point mode, and its bits that flush subnormals to zero.
#if defined(__x86_64__)
enum { FLUSHING = 1 << 15 | 1 << 6 };
static uint64_t get_mode(void) { return __builtin_ia32_stmxcsr(); }
static void set_mode(uint64_t mode) { __builtin_ia32_ldmxcsr((unsigned)mode); }
#elif defined(__aarch64__)
enum { FLUSHING = 1 << 24 };
static uint64_t get_mode(void) {
  uint64_t mode;
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
static void set_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
enum { FLUSHING = 0 };
static uint64_t get_mode(void) { return 0; }
static void set_mode(uint64_t mode) { (void)mode; }
#endif

static void work_through(void *argument) {
  Queue *queue = argument;
  // `torch.set_flush_denormal` reaches only some of the threads, so a result would depend on which took its task.
  uint64_t mode = get_mode(), flushing = mode & FLUSHING;
  if (flushing) set_mode(mode ^ flushing);
  for (int64_t index; (index = atomic_fetch_add(&queue->next, 1)) < queue->count;) queue->task(queue->job, index);
  if (flushing) set_mode(mode);
}

void mx_for_each(const Job *job, Task *task, int64_t count) {
  Queue queue = {job, task, count, 0};
  // Always the whole team: libgomp ends the threads that a smaller one leaves out, and torch would start them again.
  if (job->threads > 1 && count > 1)
    job->parallel(work_through, &queue, (unsigned)job->threads, 0);
  else
    work_through(&queue);
}
