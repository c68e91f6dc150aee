// The log-likelihood of a 784-100-100-10 ReLU network and its gradient, skipping blank pixels and units that are off.
// Weights are packed as (inputs + 1, padded outputs) for each layer, with the bias in the last row.
#include <immintrin.h>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

#ifdef __AVX512F__
constexpr int LANE = 16;
#else
constexpr int LANE = 8;
#endif
typedef float Lane __attribute__((vector_size(4 * LANE), aligned(4)));
constexpr int PIXELS = 784, UNITS = 100, CLASSES = 10, WIDE = 112 / LANE, NARROW = 16 / LANE;  // the last two count lanes
constexpr int SECOND = (PIXELS + 1) * WIDE * LANE, THIRD = SECOND + (UNITS + 1) * WIDE * LANE;
constexpr int SIZE = THIRD + (UNITS + 1) * NARROW * LANE;
#define EACH_LANE(count) _Pragma("GCC unroll 14") for (int l = 0; l < count; l++)

#ifdef __AVX512F__
static inline uint64_t above_zero(Lane x) { return _mm512_cmp_ps_mask(x, Lane{}, _CMP_GT_OQ); }
static inline Lane rough_rsqrt(Lane x) { return _mm512_rsqrt14_ps(x); }
static inline float add_up(Lane x) { return _mm512_reduce_add_ps(x); }
#else
static inline uint64_t above_zero(Lane x) { return _mm256_movemask_ps((__m256)(x > 0)); }
static inline Lane rough_rsqrt(Lane x) { return _mm256_rsqrt_ps(x); }
static inline float add_up(Lane x) { return x[0] + x[1] + x[2] + x[3] + x[4] + x[5] + x[6] + x[7]; }
#endif

// One step of Newton's method brings 1/√x to single precision.
static inline Lane rsqrt(Lane x) {
    x += 1e-30f;
    const Lane r = rough_rsqrt(x);
    return r * (1.5f - 0.5f * (x * r) * r);
}

struct Entry { int index; float value; };
struct Sparse {
    const Entry *first, *last;
    const Entry *begin() const { return first; }
    const Entry *end() const { return last; }
};
template <int N> struct alignas(64) Row {
    Lane lanes[N];
    float &operator[](int i) { return reinterpret_cast<float *>(lanes)[i]; }
};
template <int N> static Row<N> *rows(const float *packed) { return (Row<N> *)packed; }

// Σ valueᵏ · matrix[index], with k = 2 for variances.
template <bool SQUARE, int N> static inline void product(Sparse h, const Row<N> *matrix, Row<N> &out) {
    Lane sum[N] = {};
    for (auto [index, value] : h) {
        const float factor = SQUARE ? value * value : value;
        EACH_LANE(N) sum[l] += factor * matrix[index].lanes[l];
    }
    EACH_LANE(N) out.lanes[l] = sum[l];
}

// The positive values, and then the 1 that meets the bias.
static inline Entry *positives(const float *values, int count, Entry *out) {
    for (int start = 0; start < count; start += 64) {
        uint64_t mask = 0;
        for (int i = 0; i < 64 && start + i < count; i += LANE) mask |= above_zero(*(Lane *)(values + start + i)) << i;
        if (count - start < 64) mask &= (uint64_t(1) << (count - start)) - 1;
        for (; mask; mask &= mask - 1) {
            const int index = start + __builtin_ctzll(mask);
            *out++ = {index, values[index]};
        }
    }
    *out++ = {count, 1};
    return out;
}

// A layer above the first, for one row and draw: z = h·means + ε√v, with v = h²·variances, and the slope ∂z/∂v = ε / 2√v.
template <int N> struct Layer {
    Entry entries[UNITS + 1];
    Sparse h;
    Row<N> z, slope;

    void read(Row<WIDE> &below) { h = {entries, positives(&below[0], UNITS, entries)}; }
    void centre(const float *means) { product<false>(h, rows<N>(means), z); }
    void perturb(const float *variances, const float *noise) {
        product<true>(h, rows<N>(variances), slope);
        EACH_LANE(N) {
            const Lane scaled = ((Lane *)noise)[l] * rsqrt(slope.lanes[l]);
            z.lanes[l] += slope.lanes[l] * scaled;
            slope.lanes[l] = 0.5f * scaled;
        }
    }
};

// The second layer's means or variances and their gradient, with a row for each output, since few outputs are on.
struct ByOutput {
    Row<WIDE> weights[UNITS], gradient[UNITS];

    void read(const float *packed) {
        *this = {};
        for (int i = 0; i <= UNITS; i++)
            for (int j = 0; j < UNITS; j++) weights[j][i] = rows<WIDE>(packed)[i][j];
    }
    void write(float *packed) {
        for (int i = 0; i <= UNITS; i++)
            for (int j = 0; j < UNITS; j++) rows<WIDE>(packed)[i][j] = gradient[j][i];
    }
    template <bool SQUARE> void backward(Sparse by_outputs, const Row<WIDE> &inputs, Row<WIDE> &by_inputs) {
        Lane sum[WIDE] = {}, held[WIDE];
        EACH_LANE(WIDE) held[l] = SQUARE ? inputs.lanes[l] * inputs.lanes[l] : inputs.lanes[l];
        for (auto [j, by] : by_outputs) EACH_LANE(WIDE) {
            sum[l] += by * weights[j].lanes[l];
            gradient[j].lanes[l] += by * held[l];
        }
        EACH_LANE(WIDE) by_inputs.lanes[l] = SQUARE ? by_inputs.lanes[l] + 2 * inputs.lanes[l] * sum[l] : sum[l];
    }
};

// log p(label), and the gradient of its negative in place of the logits.
static inline float score(Row<NARROW> &logits, int label) {
    float top = logits[0], total = 0;
    for (int k = 1; k < CLASSES; k++) top = std::fmax(top, logits[k]);
    const float chosen = logits[label] - top;
    float *values = &logits[0];
    for (int k = 0; k < NARROW * LANE; k++) values[k] = k < CLASSES ? std::fmax(values[k] - top, -60.f) : -60.f;
#pragma omp simd reduction(+ : total)
    for (int k = 0; k < NARROW * LANE; k++) total += values[k] = std::exp(values[k]);
    for (int k = 0; k < NARROW * LANE; k++) values[k] /= total;
    values[label] -= 1;
    return chosen - std::log(total);
}

// The first layer works on one block of pixels at a time, whose weights stay in the nearest cache.
constexpr int BLOCK = 56, BLOCKS = PIXELS / BLOCK;
struct Pixel { uint8_t place, level; };
struct Pixels {
    std::vector<Pixel> lit;
    std::vector<int> starts;
};
static Pixels task, batch[BLOCKS];
static float shades[2][256];  // each level's value, and its square
static std::vector<Row<WIDE>> means, spreads;

// Index the lit pixels of a task's images, which are bytes, block by block.
extern "C" void read_task(const uint8_t *levels, int count) {
    for (int level = 0; level < 256; level++) shades[0][level] = level / 255., shades[1][level] = std::pow(level / 255., 2);
    task = {{}, {0}};
    for (int block = 0; block < count * BLOCKS; block++) {
        for (uint8_t place = 0; place < BLOCK; place++, levels++)
            if (*levels) task.lit.push_back({place, *levels});
        task.starts.push_back(task.lit.size());
    }
    task.lit.resize(task.lit.size() + BLOCK);  // batches are copied a whole block at a time
}

extern "C" void read_batch(const int64_t *chosen, int count) {
    means.resize(count), spreads.resize(count);
    for (auto &block : batch) block.lit.resize(count * BLOCK), block.starts.resize(count + 1);
    for (int n = 0; n < count; n++) {
        __builtin_prefetch(&task.starts[chosen[(n + 16) % count] * BLOCKS]);
        const int *starts = &task.starts[chosen[n] * BLOCKS], *ahead = &task.starts[chosen[(n + 8) % count] * BLOCKS];
        for (int b = 0; b < BLOCKS; b++) {
            __builtin_prefetch(&task.lit[ahead[b]]);
            std::memcpy(&batch[b].lit[batch[b].starts[n]], &task.lit[starts[b]], BLOCK * sizeof(Pixel));
            batch[b].starts[n + 1] = batch[b].starts[n] + starts[b + 1] - starts[b];
        }
    }
}

// outputs = shades(x) · weights + bias.
static void first_forward(const float *shade, const Row<WIDE> *weights, std::vector<Row<WIDE>> &outputs) {
    for (int b = 0; b < BLOCKS; b++) {
        const Pixel *lit = batch[b].lit.data(), *next = lit;
        const int *starts = batch[b].starts.data();
        const Row<WIDE> *block = weights + b * BLOCK;
        for (auto &output : outputs) {
            Lane sum[WIDE];
            EACH_LANE(WIDE) sum[l] = (b ? output : weights[PIXELS]).lanes[l];
            for (const Pixel *last = lit + *++starts; next < last; next++) {
                const float value = shade[next->level];
                const Lane *row = block[next->place].lanes;
                EACH_LANE(WIDE) sum[l] += value * row[l];
            }
            EACH_LANE(WIDE) output.lanes[l] = sum[l];
        }
    }
}

static void first_backward(const float *shade, Row<WIDE> *gradient, const std::vector<Row<WIDE>> &by_outputs) {
    gradient[PIXELS] = {};
    for (auto &by : by_outputs) EACH_LANE(WIDE) gradient[PIXELS].lanes[l] += by.lanes[l];
    for (int b = 0; b < BLOCKS; b++) {
        const Pixel *lit = batch[b].lit.data(), *next = lit;
        const int *starts = batch[b].starts.data();
        Row<WIDE> *block = gradient + b * BLOCK;
        std::memset(block, 0, BLOCK * sizeof(*block));
        for (auto &by_output : by_outputs) {
            Lane by[WIDE];
            EACH_LANE(WIDE) by[l] = by_output.lanes[l];
            for (const Pixel *last = lit + *++starts; next < last; next++) {
                const float value = shade[next->level];
                Lane *row = block[next->place].lanes;
                EACH_LANE(WIDE) row[l] += value * by[l];
            }
        }
    }
}

// out[i] = factor · values[places[i]], several times faster than torch's index_select.
extern "C" void gather(const float *__restrict values, const int *__restrict places, float *__restrict out, int count, float factor) {
    for (int i = 0; i < count; i++) out[i] = factor * values[places[i]];
}

struct Draw {
    const float *noise;
    Row<WIDE> h, by_h;
    Layer<WIDE> second;
    Layer<NARROW> third;
    Entry by_z[UNITS + 1], by_v[UNITS + 1];  // for the outputs of the second layer that are on
    int on;

    template <bool LOCAL> void third_backward(const float *weights, float *gradient) {
        on = 0;
        for (auto [j, value] : third.h) {
            Lane sum = {};
            EACH_LANE(NARROW) {
                const Lane by = third.z.lanes[l];
                sum += by * rows<NARROW>(weights)[j].lanes[l];
                rows<NARROW>(gradient)[j].lanes[l] += value * by;
                if (!LOCAL) continue;
                const Lane by_spread = value * by * third.slope.lanes[l];
                sum += 2 * by_spread * rows<NARROW>(weights + SIZE)[j].lanes[l];
                rows<NARROW>(gradient + SIZE)[j].lanes[l] += value * by_spread;
            }
            const float by = add_up(sum);
            by_z[on] = {j, by};
            if (LOCAL) by_v[on] = {j, by * second.slope[j]};
            on += j < UNITS;  // nothing lies below the bias
        }
    }
};

// With LOCAL, the variances follow the means at a distance of SIZE; without it there are none.
// A row's draws take each stage together, since they use nearly the same weights.
template <bool LOCAL>
static double pass(const int64_t *y, const float *weights, float *gradient, int count, const float *noise, const int64_t *starts) {
    static ByOutput middle[2];
    std::vector<Draw> draws(count);
    for (int part = 0; part <= LOCAL; part++) {
        std::memset(gradient + part * SIZE + THIRD, 0, (SIZE - THIRD) * sizeof(float));
        middle[part].read(weights + part * SIZE + SECOND);
    }
    first_forward(shades[0], rows<WIDE>(weights), means);
    if (LOCAL) first_forward(shades[1], rows<WIDE>(weights + SIZE), spreads);
    double total = 0;
    for (size_t n = 0; n < means.size(); n++) {
        Row<WIDE> &mean = means[n], &spread = spreads[n], inverse_sd, by_mean = {}, by_sd = {};
        mean[UNITS] = 1, spread[UNITS] = 0;  // the 1 that meets the bias
        if (LOCAL) EACH_LANE(WIDE) inverse_sd.lanes[l] = rsqrt(spread.lanes[l]);
        for (auto &draw : draws) {
            if (LOCAL) draw.noise = noise + *starts++;
            EACH_LANE(WIDE) {
                Lane z = mean.lanes[l];
                if (LOCAL) z += spread.lanes[l] * inverse_sd.lanes[l] * ((Lane *)draw.noise)[l];
                draw.h.lanes[l] = z > 0 ? z : 0;
            }
            draw.second.read(draw.h);
        }
        for (auto &draw : draws) draw.second.centre(weights + SECOND);
        if (LOCAL) for (auto &draw : draws) draw.second.perturb(weights + SIZE + SECOND, draw.noise + WIDE * LANE);
        for (auto &draw : draws) draw.third.read(draw.second.z);
        for (auto &draw : draws) draw.third.centre(weights + THIRD);
        if (LOCAL) for (auto &draw : draws) draw.third.perturb(weights + SIZE + THIRD, draw.noise + 2 * WIDE * LANE);
        for (auto &draw : draws) total += score(draw.third.z, y[n]);
        for (auto &draw : draws) draw.third_backward<LOCAL>(weights + THIRD, gradient + THIRD);
        for (auto &draw : draws) middle[0].backward<false>({draw.by_z, draw.by_z + draw.on}, draw.h, draw.by_h);
        if (LOCAL) for (auto &draw : draws) middle[1].backward<true>({draw.by_v, draw.by_v + draw.on}, draw.h, draw.by_h);
        for (auto &draw : draws) EACH_LANE(WIDE) {
            const Lane by = draw.h.lanes[l] > 0 ? draw.by_h.lanes[l] : 0;
            by_mean.lanes[l] += by;
            if (LOCAL) by_sd.lanes[l] += by * ((Lane *)draw.noise)[l];
        }
        mean = by_mean;
        if (LOCAL) EACH_LANE(WIDE) spread.lanes[l] = 0.5f * by_sd.lanes[l] * inverse_sd.lanes[l];
    }
    for (int part = 0; part <= LOCAL; part++) middle[part].write(gradient + part * SIZE + SECOND);
    first_backward(shades[0], rows<WIDE>(gradient), means);
    if (LOCAL) first_backward(shades[1], rows<WIDE>(gradient + SIZE), spreads);
    return total;
}

// Both return Σ log p(y | x) over rows and draws, and write the gradient of its negative in the means and the variances.
// A draw's noise is the window of `noise` that begins at its entry of `starts`: one for each row and draw here,
extern "C" double local_draws(const int64_t *y, const float *moments, float *gradients, const float *noise, const int64_t *starts, int draws) {
    return pass<true>(y, moments, gradients, draws, noise, starts);
}

// and one for each draw of all the weights here.
extern "C" double weight_draws(const int64_t *y, const float *moments, float *gradients, const float *noise, const int64_t *starts, int draws) {
    alignas(64) static float sd[SIZE], weights[SIZE], gradient[SIZE];
    double total = 0;
    for (int i = 0; i < SIZE; i++) sd[i] = std::sqrt(moments[SIZE + i] + 1e-30f), gradients[i] = gradients[SIZE + i] = 0;
    for (int draw = 0; draw < draws; draw++) {
        const float *own = noise + starts[draw];
        for (int i = 0; i < SIZE; i++) weights[i] = moments[i] + sd[i] * own[i];
        total += pass<false>(y, weights, gradient, 1, nullptr, nullptr);
        for (int i = 0; i < SIZE; i++) gradients[i] += gradient[i], gradients[SIZE + i] += gradient[i] * own[i];
    }
    for (int i = 0; i < SIZE; i++) gradients[SIZE + i] /= 2 * sd[i];
    return total;
}
