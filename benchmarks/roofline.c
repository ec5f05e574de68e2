// The least that this machine can take for some arithmetic, and for some traffic.
#include <omp.h>
#include <stddef.h>

#if defined(__AVX512F__)
#define BYTES 64
#elif defined(__AVX__)
#define BYTES 32
#else
#define BYTES 16
#endif
#define CHAINS 12

typedef float Vector __attribute__((vector_size(BYTES)));
volatile float sink;

// Returns the number of operations done.
double multiply_adds(long steps, float x, int threads) {
#pragma omp parallel num_threads(threads)
  {
    Vector sums[CHAINS], total = {0};
    for (int i = 0; i < CHAINS; i++) sums[i] = total + (float)i;
    for (long step = 0; step < steps; step++)
#pragma GCC unroll 12
      for (int i = 0; i < CHAINS; i++) sums[i] = sums[i] * x + x;
    for (int i = 0; i < CHAINS; i++) total += sums[i];
    sink = total[0] + total[BYTES / 4 - 1];
  }
  return 2.0 * steps * CHAINS * (BYTES / 4) * threads;
}

// Reads one range and writes another, side by side in short runs.
void move(const Vector *from, size_t read, Vector *to, size_t written, int threads) {
  size_t runs = (read > written ? read : written) / 1024 / threads * threads;
  size_t in = read / BYTES / runs, out = written / BYTES / runs;
#pragma omp parallel num_threads(threads)
  {
    typedef int Bits __attribute__((vector_size(BYTES)));
    Bits seen = {0};
#pragma omp for schedule(static)
    for (size_t run = 0; run < runs; run++) {
      for (size_t i = 0; i < in; i++) seen |= (Bits)from[run * in + i];
      for (size_t i = 0; i < out; i++) to[run * out + i] = (Vector)seen;
    }
    sink = seen[0];
  }
}
