// The kernels, written once over a Vector of 16 floats. Each instruction set's file defines that, and includes this.
//
// It also gives: SUMS, the running sums that its registers hold; PANEL_ROWS and PANEL_VECTORS, the tile of its GEMM;
// and `unscaled`, which decodes 16 codes. With LOOKS_UP_FP4, `look_up_fp4` does so for fp4, in an order of its own.
#pragma once

#include "cast.h"
#include "gemm.h"
#include "gemv.h"

TARGET int RUN(Job *job) {
  if (job->plan.operation != LINEAR) return cast(job);
  return job->plan.tokens <= MOST_GEMV_TOKENS ? gemv(job) : gemm(job);
}
