// Runs the CPU kernels in a process of their own, as qemu and AddressSanitizer need.
//
// A request is the plan and the seven tensors of `library.run`, each as its size in bytes and its contents. The answer
// is their contents afterwards. Each gets memory of exactly its size, so a read past its end is seen.
#include <stdio.h>
#include <stdlib.h>

#include "mx.h"

enum { BUFFERS = 8 };

static void alone(void (*work)(void *), void *argument, unsigned threads, unsigned flags) {
  (void)threads, (void)flags;
  work(argument);
}

int main(void) {
  for (size_t sizes[BUFFERS]; fread(sizes, sizeof sizes, 1, stdin);) {
    void *b[BUFFERS] = {0};
    for (int i = 0; i < BUFFERS; i++)
      if (sizes[i] && !fread(b[i] = malloc(sizes[i]), sizes[i], 1, stdin)) return 1;
    if (mx_run(b[0], b[1], b[2], b[3], b[4], b[5], b[6], b[7], alone, 3)) return 1;
    for (int i = 0; i < BUFFERS; i++) {
      if (sizes[i]) fwrite(b[i], sizes[i], 1, stdout);
      free(b[i]);
    }
    fflush(stdout);
  }
  return 0;
}
