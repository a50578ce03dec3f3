/* Fake quantization in one pass forward and one backward. The arithmetic is that of the codecs, operation for operation.

   For `rows_forward`, a row is cut into chunks of 32 runs of `lanes` elements. A mask has `lanes` words for each chunk,
   and bit k of word j is set if element j of run k gets no gradient: unlike bits in the elements' own order, these
   pack and unpack in vector loops. */
#include <math.h>
#include <stdint.h>
#include <string.h>
#ifdef __linux__
#include <sys/mman.h>
#endif

#define SLACK (1.0f + 0x1p-21f)
#define LARGEST_PAIR 128
#define MOST_LANES 256
#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

/* As in cast.py and saved.py. */
#define CLIPPED 32767.0f
#define PER_STEP 65532.0f
enum { GIVEN, SYMMETRIC, AFFINE, HALF, SIGNED_HALF, POWER, NEAREST_POWER, FP8_SHARE };
typedef struct {
    int64_t qmin, qmax, scaling, fits, clips, margin, mantissa_bits, least_exponent, pairs, level_count, levels[];
} Rounding;

typedef struct {
    float scale, zero_point;
} Grid;

INLINE uint32_t bits_of(float x) {
    uint32_t bits;
    memcpy(&bits, &x, 4);
    return bits;
}

INLINE float float_of(uint32_t bits) {
    float x;
    memcpy(&x, &bits, 4);
    return x;
}

/* glibc maps an output this large anew in each step, and touching its small pages would take longer than the kernel. */
INLINE void prefer_huge_pages(void *begin, int64_t bytes) {
#ifdef MADV_HUGEPAGE
    const int64_t huge = 1 << 21, skipped = -(uintptr_t)begin % huge;
    if (begin && bytes >= 8 * huge) madvise((char *)begin + skipped, (bytes - skipped) / huge * huge, MADV_HUGEPAGE);
#endif
}

/* NaN passes. */
INLINE float clamped(float x, float low, float high) {
    x = x < low ? low : x;
    return x > high ? high : x;
}

INLINE float power_below(float x) { return float_of(bits_of(x) & 0x7F800000); }

/* The nearest float with so few bits. `unit` is two to the minus their number. */
INLINE float narrowed(float x, float least_normal, float unit) {
    const float step = MAX(power_below(x), least_normal) * unit;
    return nearbyintf(x * float_of(0x7F000000 - bits_of(step))) * step; /* times the exact inverse of a power of two */
}

/* `upper` and `lower` are the values of `first` and `second`, or the group's own ends. */
INLINE Grid grid_of(const Rounding *rounding, const int64_t scaling, float upper, float lower, float gain, float whole) {
    const float qmin = rounding->qmin, qmax = rounding->qmax, reach = MAX(upper, -lower);
    if (scaling == GIVEN) return (Grid){upper, lower};
    if (scaling == SYMMETRIC) return (Grid){MAX(reach, 1e-12f) / qmax * gain, 0};
    if (scaling == AFFINE) {
        const float scale = MAX(upper - lower, 1e-12f) / (qmax - qmin);
        return (Grid){scale * gain, clamped(nearbyintf(qmin - lower / scale), qmin, qmax)};
    }
    if (scaling == HALF || scaling == SIGNED_HALF) {
        const float size = narrowed(clamped(reach / -qmin * gain, 0x1p-24f, 65504), 0x1p-14f, 0x1p-10f);
        return (Grid){scaling == SIGNED_HALF && -lower < upper ? -size : size, 0};
    }
    if (scaling == FP8_SHARE) return (Grid){narrowed(clamped(reach / qmax / whole, 0x1p-6f, 448), 0x1p-6f, 0.125f) * whole, 0};
    const float largest = scaling == NEAREST_POWER ? reach + power_below(reach) / 4 : reach;
    return (Grid){MAX(power_below(largest) / power_below(qmax), 0x1p-126f), 0};
}

INLINE float gain_of(const float *log_gains, int64_t at) { return log_gains ? (float)exp(log_gains[at]) : 1.0f; }

/* A row of `Saved.grids`: the ends are codes less the zero point, and `factor` turns steps into what is learned. */
typedef struct {
    float scale, low, high, factor;
} Range;

INLINE int is_within(float steps, Range range) { return (steps >= range.low * SLACK) & (steps <= range.high * SLACK); }

/* What `rows_forward` reads and writes. Element i is stretched by `factors[i / run % count]`. */
typedef struct {
    const float *x, *factors;
    float *y, *rectified;
    int16_t *remainders;
    int64_t run, count, lanes;
    float bottom, top;
} Pass;

INLINE void gather_factors(const Pass *pass, int64_t begin, int64_t size, float *room) {
    const int64_t run = pass->run, count = pass->count;
    int64_t channel = begin / run % count, offset = begin % run;
    for (int64_t i = 0, some; run == 1 && i < size; i += some, channel = 0) {
        some = MIN(size - i, count - channel);
        memcpy(room + i, pass->factors + channel, some * sizeof(float));
    }
    for (int64_t i = 0, some; run > 1 && i < size; i += some, offset = 0, channel = (channel + 1) % count) {
        some = MIN(size - i, run - offset);
        for (int64_t j = 0; j < some; j++) room[i + j] = pass->factors[channel];
    }
}

/* The four switches are constants at each call, so every combination becomes its own vector loop. */
INLINE void forward_chunk(const Pass pass, Range range, uint32_t *stopped, uint32_t *inactive, int64_t begin, int64_t end,
                          const int masked, const int both, const int sloped, const int stretched) {
    float factors[MOST_LANES];
    for (int64_t j = 0; masked && j < pass.lanes; j++) stopped[j] = 0;
    for (int64_t j = 0; both && j < pass.lanes; j++) inactive[j] = 0;
    for (uint32_t bit = 1; begin < end; begin += pass.lanes, bit <<= 1) {
        const int64_t count = MIN(pass.lanes, end - begin);
        if (stretched) gather_factors(&pass, begin, count, factors);
#pragma omp simd
        for (int64_t j = 0; j < count; j++) {
            const int64_t i = begin + j;
            const int passes = (pass.x[i] > pass.bottom) & (pass.x[i] < pass.top);
            const float value = clamped(pass.x[i], pass.bottom, pass.top);
            const float steps = (stretched ? value * factors[j] : value) / range.scale;
            const float code = clamped(nearbyintf(steps), range.low, range.high);
            const int within = is_within(steps, range);
            pass.y[i] = stretched ? code * range.scale / factors[j] : code * range.scale;
            if (masked) stopped[j] |= (within & passes) ? 0 : bit;
            if (both) pass.rectified[i] = value, inactive[j] |= passes ? 0 : bit;
            if (sloped) {
                const float beyond = steps > range.high ? CLIPPED : -CLIPPED;
                pass.remainders[i] = (int32_t)(within ? nearbyintf((code - steps) * PER_STEP) : beyond);
            }
        }
    }
}

/* Applies the bound of pairs.py in place, to the values of symmetric codes. Nearly every row obeys it already. */
INLINE void bound_pairs(float *y, int64_t size, float scale, const int64_t apart) {
    const float limit = (LARGEST_PAIR + 0.5f) * scale, half = LARGEST_PAIR / 2 * scale;
    for (int64_t i = 0; apart < 0 && i < size; i++) y[i] = clamped(y[i], -half, half);
    if (apart < 0) return;
    int exceeds = 0;
    for (int64_t begin = 0; begin < size; begin += 2 * apart)
        for (int64_t i = begin; i < begin + apart; i++) exceeds |= fabsf(y[i] + y[i + apart]) > limit;
    for (int64_t begin = 0; exceeds && begin < size; begin += 2 * apart)
        for (int64_t i = begin; i < begin + apart; i++) {
            if (!(fabsf(y[i] + y[i + apart]) > limit)) continue;
            const int second_is_larger = fabsf(y[i + apart]) > fabsf(y[i]);
            const float kept = nearbyintf(y[i + apart * !second_is_larger] / scale);
            y[i + apart * second_is_larger] = (copysignf(LARGEST_PAIR, kept) - kept) * scale;
        }
}

/* `relu` is 0 for none, 1 for ReLU and 6 for ReLU6. Its result goes to `rectified`, if given. That or `y` may be `x`. */
void rows_forward(const float *x, float *y, float *rectified, uint32_t *masks, int16_t *remainders, Range *ranges,
                  const float *first, const float *second, const float *log_gains, const float *signs,
                  const float *factors, const Rounding *rounding, int64_t rows, int64_t columns, int64_t lanes,
                  int64_t run, int64_t count, int64_t relu, int64_t threads) {
    const int64_t size = 32 * lanes, chunks = (columns + size - 1) / size;
    const float bottom = relu ? 0.0f : -INFINITY, top = relu == 6 ? 6.0f : INFINITY;
    const Pass pass = {x, factors, y, rectified, remainders, run, count, lanes, bottom, top};
    if (y != x) prefer_huge_pages(y, rows * columns * sizeof(float));
#pragma omp parallel for num_threads(threads) if (threads > 1)
    for (int64_t job = 0; job < rows * chunks; job++) {
        const int64_t row = job / chunks, begin = row * columns + job % chunks * size;
        const int64_t end = MIN(begin + size, (row + 1) * columns);
        const Grid grid =
            grid_of(rounding, rounding->scaling, first[row], second ? second[row] : 0, gain_of(log_gains, row), 1);
        const float scale = signs && signs[row] < 0 ? -grid.scale : grid.scale;
        const Range range = {scale, rounding->qmin - grid.zero_point, rounding->qmax - grid.zero_point,
                             log_gains ? scale : 1.0f};
        if (ranges && job % chunks == 0) ranges[row] = range;
        uint32_t *stopped = masks ? masks + job * lanes : 0, *inactive = rectified ? stopped + rows * chunks * lanes : 0;
#define RUN(...) forward_chunk(pass, range, stopped, inactive, begin, end, __VA_ARGS__)
        if (rectified) remainders ? RUN(1, 1, 1, 0) : factors ? RUN(1, 1, 0, 1) : RUN(1, 1, 0, 0);
        else if (masks) remainders ? RUN(1, 0, 1, 0) : factors ? RUN(1, 0, 0, 1) : RUN(1, 0, 0, 0);
        else factors ? RUN(0, 0, 0, 1) : RUN(0, 0, 0, 0);
        if (rounding->pairs == 1) bound_pairs(y + begin, end - begin, grid.scale, 1);
    }
    for (int64_t row = 0; rounding->pairs && rounding->pairs != 1 && row < rows; row++) { /* these may span two chunks */
        const float scale = grid_of(rounding, SYMMETRIC, first[row], 0, gain_of(log_gains, row), 1).scale;
        bound_pairs(y + row * columns, columns, scale, rounding->pairs);
    }
}

INLINE void backward_chunk(const float *grad, const float *rectified_grad, const uint32_t *stopped,
                           const uint32_t *inactive, float *by_x, int64_t begin, int64_t end, int64_t lanes,
                           const int both) {
    for (uint32_t bit = 1; begin < end; begin += lanes, bit <<= 1) {
        const int64_t count = MIN(lanes, end - begin);
#pragma omp simd
        for (int64_t j = 0; j < count; j++) {
            const float incoming = grad[begin + j], other = both ? rectified_grad[begin + j] : 0.0f;
            const float passed = stopped[j] & bit ? 0.0f : incoming;
            by_x[begin + j] = both ? passed + (inactive[j] & bit ? 0.0f : other) : passed;
        }
    }
}

/* The gradient of a scale, in steps: from the `remainders`, or from `x` itself. */
INLINE float by_scale(const float *grad, const int16_t *remainders, const float *x, Range range, int64_t begin, int64_t end) {
    float sum = 0.0f;
    if (remainders) {
#pragma omp simd reduction(+ : sum)
        for (int64_t i = begin; i < end; i++) {
            const float kept = remainders[i], inside = kept * (1 / PER_STEP);
            sum += grad[i] * (kept == CLIPPED ? range.high : kept == -CLIPPED ? range.low : inside);
        }
        return sum;
    }
#pragma omp simd reduction(+ : sum)
    for (int64_t i = begin; i < end; i++) {
        const float steps = x[i] / range.scale;
        sum += grad[i] * (clamped(nearbyintf(steps), range.low, range.high) - (is_within(steps, range) ? steps : 0.0f));
    }
    return sum;
}

/* `rectified_grad`, if given, is that of `rectified`. `by_x` may be `grad`, which then is only touched where it stops.
   `parts` has room for one partial sum for each chunk, so the `sums` do not depend on the threads. */
void rows_backward(const float *grad, const float *rectified_grad, const uint32_t *masks, const int16_t *remainders,
                   const float *x, const Range *ranges, float *by_x, float *parts, float *sums, int64_t rows,
                   int64_t columns, int64_t lanes, int64_t threads) {
    const int64_t size = 32 * lanes, chunks = (columns + size - 1) / size;
#pragma omp parallel for num_threads(threads) if (threads > 1)
    for (int64_t job = 0; job < rows * chunks; job++) {
        const int64_t row = job / chunks, begin = row * columns + job % chunks * size;
        const int64_t end = MIN(begin + size, (row + 1) * columns);
        const uint32_t *stopped = masks + job * lanes, *inactive = stopped + rows * chunks * lanes;
        if (ranges) parts[job] = by_scale(grad, remainders, x, ranges[row], begin, end);
        uint32_t changes = by_x != grad;
        for (int64_t j = 0; j < lanes; j++) changes |= stopped[j];
        if (rectified_grad) backward_chunk(grad, rectified_grad, stopped, inactive, by_x, begin, end, lanes, 1);
        else if (changes) backward_chunk(grad, 0, stopped, 0, by_x, begin, end, lanes, 0);
    }
    for (int64_t row = 0; ranges && row < rows; row++) {
        double sum = 0;
        for (int64_t chunk = 0; chunk < chunks; chunk++) sum += parts[row * chunks + chunk];
        sums[row] = sum * ranges[row].factor;
    }
}

/* `groups_forward` works on tiles that stay in the cache, so that each step can be a plain vector loop of its own. */
enum { TILE = 1024, MOST_GROUPS = TILE / 8 };

INLINE const float *read_floats(const void *x, int64_t begin, int64_t size, int64_t is_bfloat16, float *room) {
    if (!is_bfloat16) return (const float *)x + begin;
#pragma omp simd
    for (int64_t i = 0; i < size; i++) room[i] = float_of((uint32_t)((const uint16_t *)x)[begin + i] << 16);
    return room;
}

INLINE void write_bfloat16(const float *values, uint16_t *y, int64_t size) {
#pragma omp simd
    for (int64_t i = 0; i < size; i++) {
        const uint32_t bits = bits_of(values[i]);
        y[i] = values[i] != values[i] ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    }
}

INLINE void widen(const float *x, int64_t size, float *upper, float *lower) {
    float high = *upper, low = *lower;
#pragma omp simd reduction(max : high) reduction(min : low)
    for (int64_t i = 0; i < size; i++) high = MAX(high, x[i]), low = MIN(low, x[i]);
    *upper = high, *lower = low;
}

INLINE void spread(const float *by_group, float *by_element, int64_t groups, const int64_t run) {
    for (int64_t group = 0; group < groups; group++)
        for (int64_t i = 0; i < run; i++) by_element[group * run + i] = by_group[group];
}

/* Each element comes with its own scale and zero point. */
static void round_tile(const Rounding *rounding, const float *restrict x, const float *restrict scales,
                       const float *restrict zero_points, int64_t size, float *restrict y, uint8_t *restrict mask,
                       float *restrict slope, int by_gain) {
    const float qmin = rounding->qmin, qmax = rounding->qmax, margin = rounding->margin;
    const float slack = rounding->margin ? 1.0f : SLACK;
    float steps[TILE], codes[TILE];
#define EACH _Pragma("omp simd") for (int64_t i = 0; i < size; i++)
    EACH steps[i] = x[i] / scales[i];
    if (rounding->level_count) {
        float levels[16];
        for (int k = 0; k < 16; k++) levels[k] = rounding->levels[k];
        EACH {
            const float place = 2 * steps[i] + 256;
            float code = levels[0];
#pragma GCC unroll 15
            for (int k = 1; k < 16; k++) code = place >= levels[k - 1] + levels[k] + 256 ? levels[k] : code;
            codes[i] = code;
        }
    } else if (rounding->mantissa_bits) {
        const float least_normal = ldexpf(1, rounding->least_exponent), unit = ldexpf(1, -rounding->mantissa_bits);
        EACH codes[i] = narrowed(clamped(steps[i], qmin, qmax), least_normal, unit);
    } else {
        EACH codes[i] = clamped(nearbyintf(steps[i]), qmin - zero_points[i], qmax - zero_points[i]) + 0.0f;
    }
    EACH y[i] = codes[i] * scales[i];
    if (mask) EACH mask[i] = (steps[i] >= (qmin - zero_points[i]) * slack - margin) &
                             (steps[i] <= (qmax - zero_points[i]) * slack + margin);
    if (slope) EACH slope[i] = (codes[i] - (mask[i] ? steps[i] : 0.0f)) * (by_gain ? scales[i] : 1.0f);
}

/* Each `run` of elements has one scale, and after `count` of them the scales repeat. A slope needs a mask. */
void groups_forward(const void *x, void *y, uint8_t *mask, float *slope, const float *first, const float *second,
                    const float *log_gains, const Rounding *rounding, int64_t size, int64_t run, int64_t count,
                    int64_t is_bfloat16, int64_t threads) {
    /* A job is several short groups, or a long one that fits its own scale, or a tile of any other long one. */
    const int64_t scaling = rounding->scaling, together = MAX(TILE / run, 1), groups = size / run;
    const int64_t pieces = rounding->fits ? 1 : (run + TILE - 1) / TILE, jobs = (groups + together - 1) / together * pieces;
    const float whole = scaling == FP8_SHARE ? MAX(*first, 1e-12f) / (448 * rounding->qmax) : 1;
    prefer_huge_pages(y, size * (is_bfloat16 ? 2 : 4));
    prefer_huge_pages(mask, size);
#pragma omp parallel for num_threads(threads) if (threads > 1)
    for (int64_t job = 0; job < jobs; job++) {
        const int64_t group = job / pieces * together, here = MIN(together, groups - group);
        const int64_t begin = group * run + job % pieces * TILE;
        const int64_t end = pieces > 1 ? MIN(begin + TILE, (group + 1) * run) : (group + here) * run;
        float uppers[MOST_GROUPS], lowers[MOST_GROUPS], gains[MOST_GROUPS], scales[TILE], zero_points[TILE];
        float given[TILE], rounded[TILE];
        for (int64_t g = 0, at = group % count; g < here; g++, at = at + 1 == count ? 0 : at + 1) {
            uppers[g] = rounding->fits ? 0 : first[at];
            lowers[g] = rounding->fits || !second ? 0 : second[at];
            gains[g] = gain_of(log_gains, at);
            for (int64_t i = 0; rounding->fits && i < run; i += TILE) {
                const int64_t some = MIN(TILE, run - i);
                widen(read_floats(x, begin + g * run + i, some, is_bfloat16, given), some, uppers + g, lowers + g);
            }
        }
#define GRIDS(SCALING)                                                                        \
    if (scaling == SCALING) _Pragma("omp simd") for (int64_t g = 0; g < here; g++) {          \
        const Grid grid = grid_of(rounding, SCALING, uppers[g], lowers[g], gains[g], whole);  \
        uppers[g] = grid.scale, lowers[g] = grid.zero_point;                                  \
    }
        GRIDS(SYMMETRIC) GRIDS(AFFINE) GRIDS(HALF) GRIDS(SIGNED_HALF) GRIDS(POWER) GRIDS(NEAREST_POWER) GRIDS(FP8_SHARE)
        if (run == 32) spread(uppers, scales, here, 32), spread(lowers, zero_points, here, 32);
        else spread(uppers, scales, here, MIN(run, TILE)), spread(lowers, zero_points, here, MIN(run, TILE));
        for (int64_t at = begin; at < end; at += TILE) {
            const int64_t some = MIN(TILE, end - at);
            round_tile(rounding, read_floats(x, at, some, is_bfloat16, given), scales, zero_points, some,
                       is_bfloat16 ? rounded : (float *)y + at, mask ? mask + at : 0, slope ? slope + at : 0, !!log_gains);
            if (is_bfloat16) write_bfloat16(rounded, (uint16_t *)y + at, some);
        }
    }
}

/* `by_x` may be `grad`, which then is only touched in the lines of memory where it stops. */
void groups_backward(const void *grad, const uint8_t *mask, void *by_x, int64_t size, int64_t bytes, int64_t threads) {
    enum { LINE = 64 };
#pragma omp parallel for num_threads(threads) if (threads > 1)
    for (int64_t begin = 0; begin < size; begin += LINE) {
        const int64_t end = MIN(begin + LINE, size);
        if (by_x == grad && !memchr(mask + begin, 0, end - begin)) continue;
#define MASKED(TYPE) \
    _Pragma("omp simd") for (int64_t i = begin; i < end; i++) ((TYPE *)by_x)[i] = ((const TYPE *)grad)[i] & -(TYPE)mask[i]
        if (bytes == 2) {
            MASKED(uint16_t);
        } else {
            MASKED(uint32_t);
        }
    }
}

/* Counts finite values into `2 * bins` bins, the positive ones first. The one after those takes the exact zeros. */
void histogram(const float *x, const float *width, int64_t *counts, int64_t size, int64_t bins) {
    enum { RUN = 1024 };
    const float per_unit = 1.0f / *width; /* exact, since the width is a power of two */
    for (int64_t begin = 0; begin < size; begin += RUN) {
        const int64_t count = MIN(RUN, size - begin);
        int32_t index[RUN];
#pragma omp simd
        for (int64_t j = 0; j < count; j++) {
            const float value = x[begin + j];
            const int32_t bin = (int32_t)(fabsf(value) * per_unit) + (value < 0 ? bins : 0);
            index[j] = value == 0 ? 2 * bins : bin;
        }
        for (int64_t j = 0; j < count; j++) counts[index[j]]++;
    }
}
