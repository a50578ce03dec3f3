/* Fake quantization in one pass forward and one backward. Each row of a dense matrix has its own scale.
   The arithmetic is that of integer.py and fake_quant.py, operation for operation. */
#include <math.h>
#include <stdint.h>

#define CHUNK 8192
#define SLACK (1.0f + 0x1p-21f)
#define INLINE static inline __attribute__((always_inline))

/* `masked` and `sloped` are constants at each call, so every combination becomes its own vector loop. */
INLINE void forward_chunk(const float *restrict x, float *restrict y, uint8_t *restrict inside, float *restrict slope,
                          int64_t begin, int64_t end, float scale, float low, float high, float lowest_inside,
                          const int masked, const int sloped) {
    const float highest_inside = high * SLACK;
#pragma omp simd
    for (int64_t i = begin; i < end; i++) {
        const float steps = x[i] / scale;
        float code = nearbyintf(steps);
        code = code < low ? low : code;
        code = code > high ? high : code;
        y[i] = code * scale;
        const int within = (steps >= lowest_inside) & (steps <= highest_inside);
        if (masked) inside[i] = within;
        if (sloped) slope[i] = code - (within ? steps : 0.0f);
    }
}

void forward(const float *x, float *y, uint8_t *inside, float *slope, const float *scales, const float *zero_points,
             int64_t rows, int64_t columns, int64_t qmin, int64_t qmax, int64_t relu, int64_t threads) {
    const int64_t chunks = (columns + CHUNK - 1) / CHUNK;
#pragma omp parallel for num_threads(threads) if (threads > 1)
    for (int64_t job = 0; job < rows * chunks; job++) {
        const int64_t row = job / chunks, begin = row * columns + job % chunks * CHUNK;
        const int64_t end = begin + CHUNK < (row + 1) * columns ? begin + CHUNK : (row + 1) * columns;
        const float zero_point = zero_points ? zero_points[row] : 0.0f;
        const float low = relu ? 0.0f : qmin - zero_point, high = qmax - zero_point;
        const float lowest_inside = relu ? 0x1p-149f : low * SLACK;
        if (slope) forward_chunk(x, y, inside, slope, begin, end, scales[row], low, high, lowest_inside, 1, 1);
        else if (inside) forward_chunk(x, y, inside, slope, begin, end, scales[row], low, high, lowest_inside, 1, 0);
        else forward_chunk(x, y, inside, slope, begin, end, scales[row], low, high, lowest_inside, 0, 0);
    }
}

/* Writes one partial sum of the scale's gradient for each chunk, so the total does not depend on the threads. */
void backward(const float *restrict grad, const uint8_t *restrict inside, const float *restrict slope,
              float *restrict by_x, float *restrict sums, int64_t rows, int64_t columns, int64_t threads) {
    const int64_t chunks = (columns + CHUNK - 1) / CHUNK;
#pragma omp parallel for num_threads(threads) if (threads > 1)
    for (int64_t job = 0; job < rows * chunks; job++) {
        const int64_t row = job / chunks, begin = row * columns + job % chunks * CHUNK;
        const int64_t end = begin + CHUNK < (row + 1) * columns ? begin + CHUNK : (row + 1) * columns;
#pragma omp simd
        for (int64_t i = begin; i < end; i++) {
            const float incoming = grad[i];
            by_x[i] = inside[i] ? incoming : 0.0f;
        }
        if (slope) {
            float sum = 0.0f;
#pragma omp simd reduction(+ : sum)
            for (int64_t i = begin; i < end; i++) sum += grad[i] * slope[i];
            sums[job] = sum;
        }
    }
}
