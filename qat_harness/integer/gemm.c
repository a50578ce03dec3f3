/* Exact int8 products for x86 CPUs without VNNI, where torch._int_mm is a plain loop and the libraries' fast kernels
   saturate. Both operands are widened to 16 bits, so pairs of products add up in 32. The block-sparse product also has
   a VNNI form. */
#include <immintrin.h>
#include <stdint.h>

#ifndef __AVX2__
#error These kernels need AVX2.
#endif

#define LOAD(address) _mm256_loadu_si256((const __m256i *)(address))
#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define PANEL 96 /* weight rows that stay in the L2 cache while the batch passes over them */

INLINE int32_t total(__m256i v) {
    __m128i s = _mm_add_epi32(_mm256_castsi256_si128(v), _mm256_extracti128_si256(v, 1));
    s = _mm_hadd_epi32(s, s);
    return _mm_cvtsi128_si32(_mm_hadd_epi32(s, s));
}

/* `rows` (4 or 1) inputs against two weight rows: as many sums as the registers hold. */
INLINE void tile(const int16_t *x, const int8_t *w, int32_t *y, int64_t n, int64_t outputs, int64_t depth, const int rows) {
    const int8_t *pair[2] = {w + n * depth, w + MIN(n + 1, outputs - 1) * depth};
    __m256i sums[4][2] = {0};
    int64_t k = 0;
    for (; k + 16 <= depth; k += 16) {
        const __m256i first = _mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)(pair[0] + k)));
        const __m256i second = _mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)(pair[1] + k)));
#pragma GCC unroll 4
        for (int i = 0; i < rows; i++) {
            const __m256i input = LOAD(x + i * depth + k);
            sums[i][0] = _mm256_add_epi32(sums[i][0], _mm256_madd_epi16(input, first));
            sums[i][1] = _mm256_add_epi32(sums[i][1], _mm256_madd_epi16(input, second));
            __asm__("" : "+x"(sums[i][0]), "+x"(sums[i][1])); /* or GCC copies every sum on every round */
        }
    }
#pragma GCC unroll 4
    for (int i = 0; i < rows; i++)
#pragma GCC unroll 2
        for (int j = 0; j < 2; j++) {
            int32_t sum = total(sums[i][j]);
            for (int64_t rest = k; rest < depth; rest++) sum += x[i * depth + rest] * pair[j][rest];
            y[i * outputs + MIN(n + j, outputs - 1)] = sum;
        }
}

/* y (batch, outputs) = x (batch, depth) times the transpose of w (outputs, depth). */
void dense(const int16_t *x, const int8_t *w, int32_t *y, int64_t batch, int64_t outputs, int64_t depth, int64_t threads) {
#pragma omp parallel for collapse(2) num_threads(threads)
    for (int64_t panel = 0; panel < outputs; panel += PANEL)
        for (int64_t m = 0; m < batch; m += 4)
            for (int64_t n = panel; n < MIN(panel + PANEL, outputs); n += 2) {
                if (m + 4 <= batch) tile(x + m * depth, w, y + m * outputs, n, outputs, depth, 4);
                else for (int64_t i = m; i < batch; i++) tile(x + i * depth, w, y + i * outputs, n, outputs, depth, 1);
            }
}

#ifdef __AVX512VNNI__
/* The bits in which `sparse` takes each code. */
int sparse_width(void) { return 8; }

/* As below, but x is (chunks, depth / 4, 32, 4) bytes, so that a whole block meets a chunk at once. VNNI wants unsigned
   inputs: each gets 128 added, and `offset` gathers what that adds to the sums. */
void sparse(const int32_t *x, const int32_t *pointers, const int32_t *columns, const int32_t *blocks, int32_t *y,
            int64_t chunks, int64_t outputs, int64_t depth, int64_t threads) {
#pragma omp parallel for collapse(2) num_threads(threads)
    for (int64_t chunk = 0; chunk < chunks; chunk++)
        for (int64_t n = 0; n < outputs; n++) {
            const __m512i shift = _mm512_set1_epi8(-128);
            __m512i sums[2] = {0}, offset = {0};
            for (int64_t block = pointers[n]; block < pointers[n + 1]; block++) {
                const int32_t *inputs = x + (chunk * depth / 4 + columns[block]) * 32;
                const __m512i weights = _mm512_set1_epi32(blocks[block]);
                offset = _mm512_dpbusd_epi32(offset, shift, weights);
                for (int i = 0; i < 2; i++)
                    sums[i] = _mm512_dpbusd_epi32(sums[i], _mm512_loadu_si512(inputs + 16 * i) ^ shift, weights);
            }
            for (int i = 0; i < 2; i++)
                _mm512_storeu_si512(y + (chunk * outputs + n) * 32 + 16 * i, _mm512_sub_epi32(sums[i], offset));
        }
}
#else
int sparse_width(void) { return 16; }

/* The product for 1×4 blocks in CSR form. The batch is cut into chunks of 32: x is (chunks, depth / 2, 32, 2) and
   y is (chunks, outputs, 32), so that one pair of weights meets a whole chunk at once. */
void sparse(const int16_t *x, const int32_t *pointers, const int32_t *columns, const int32_t *weight_pairs, int32_t *y,
            int64_t chunks, int64_t outputs, int64_t depth, int64_t threads) {
#pragma omp parallel for collapse(2) num_threads(threads)
    for (int64_t chunk = 0; chunk < chunks; chunk++)
        for (int64_t n = 0; n < outputs; n++) {
            __m256i sums[4] = {0};
            for (int64_t block = pointers[n]; block < pointers[n + 1]; block++) {
                const int16_t *inputs = x + (chunk * depth + 4 * columns[block]) * 32;
#pragma GCC unroll 8
                for (int i = 0; i < 8; i++) {
                    const __m256i weights = _mm256_set1_epi32(weight_pairs[2 * block + i / 4]);
                    sums[i % 4] = _mm256_add_epi32(sums[i % 4], _mm256_madd_epi16(LOAD(inputs + 16 * i), weights));
                }
            }
#pragma GCC unroll 4
            for (int i = 0; i < 4; i++) _mm256_storeu_si256((__m256i *)(y + (chunk * outputs + n) * 32) + i, sums[i]);
        }
}
#endif
