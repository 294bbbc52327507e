// Vectors of the widest kind that this build's instruction set has, and the maths on them.
#pragma once

#include <stdint.h>
#include <string.h>

#include <utility>

#if defined(__SSE2__)
#include <immintrin.h>
#endif

#define HFA_INLINE inline __attribute__((always_inline))
#define HFA_UNROLL _Pragma("GCC unroll 16")

// The register tile is 6 x kTileVectors accumulators: 24 of 32 registers, or 12 of 16.
// HFA_EMULATE_AVX512 gives the baseline build AVX-512's tiles and bf16 dot products, slowly, for tests. With
// HFA_AMX too, it gets AMX's registers.
#if defined(__AVX512F__) || defined(HFA_EMULATE_AVX512)
constexpr int kLanes = 16, kTileVectors = 4;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kTileVectors = 2;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kTileVectors = 4;
#else
constexpr int kLanes = 4, kTileVectors = 2;
#endif

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef int32_t IntVec __attribute__((vector_size(4 * kLanes)));
typedef uint32_t BitVec __attribute__((vector_size(4 * kLanes)));
typedef uint16_t HalfVec __attribute__((vector_size(2 * kLanes)));
typedef uint8_t ByteVec __attribute__((vector_size(kLanes)));

constexpr float kInfinity = __builtin_huge_valf();

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
constexpr int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }

template <class V = Vec>
HFA_INLINE V load(const void* source) {
  V v;
  memcpy(&v, source, sizeof v);
  return v;
}

// Not memcpy, which may alias anything and would make the compiler reload every pointer and stride.
HFA_INLINE void store(float* target, Vec v) {
  typedef float Unaligned __attribute__((vector_size(4 * kLanes), aligned(4)));
  *reinterpret_cast<Unaligned*>(target) = v;
}

HFA_INLINE Vec splat(float x) { return x - Vec{}; }

// Returns b if either is NaN.
HFA_INLINE Vec vmax(Vec a, Vec b) {
#if defined(__AVX512F__)
  return _mm512_max_ps(a, b);
#elif defined(__AVX2__)
  return _mm256_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}

HFA_INLINE Vec max_keeping_nan(Vec a, Vec b) { return a != a ? a : vmax(a, b); }

// Each lane of `pairs` holds two bf16 numbers. Adds their dot product with the two in `pair`.
HFA_INLINE Vec add_pair_products(Vec sum, uint32_t pair, Vec pairs) {
  const BitVec left = BitVec{} + pair, right = (BitVec)pairs;
#if defined(__AVX512BF16__)
  return _mm512_dpbf16_ps(sum, (__m512bh)left, (__m512bh)right);
#else
  sum += (Vec)(left & 0xffff0000) * (Vec)(right & 0xffff0000);
  return sum + (Vec)(left << 16) * (Vec)(right << 16);
#endif
}

HFA_INLINE bool any_greater(Vec a, Vec b) {
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((Vec)(a > b));
#else
  const IntVec greater = a > b;
  int32_t any = 0;
  for (int i = 0; i < kLanes; ++i) any |= greater[i];
  return any;
#endif
}

namespace lanes {

using All = std::make_integer_sequence<int, kLanes>;

template <int... Index>
HFA_INLINE Vec shuffle(Vec a, Vec b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Index...);
#else
  return __builtin_shuffle(a, b, IntVec{Index...});
#endif
}

// Swaps the odd runs of `Run` lanes in a with the even runs in b.
template <int Run, int... I>
HFA_INLINE void exchange(Vec& a, Vec& b, std::integer_sequence<int, I...>) {
  const Vec even = shuffle<(I & Run ? kLanes + I - Run : I)...>(a, b);
  b = shuffle<(I & Run ? kLanes + I : I + Run)...>(a, b);
  a = even;
}

template <int... I>
HFA_INLINE IntVec iota(std::integer_sequence<int, I...>) {
  return IntVec{I...};
}

}  // namespace lanes

HFA_INLINE IntVec lane_index() { return lanes::iota(lanes::All{}); }

template <int Run = kLanes / 2>
HFA_INLINE void transpose(Vec (&v)[kLanes]) {
  HFA_UNROLL
  for (int i = 0; i < kLanes; ++i)
    if (!(i & Run)) lanes::exchange<Run>(v[i], v[i + Run], lanes::All{});
  if constexpr (Run > 1) transpose<Run / 2>(v);
}

// Lane i of the result is the sum of v[i]. Overwrites v.
template <int Run = kLanes / 2>
HFA_INLINE Vec sum_each(Vec (&v)[kLanes]) {
  HFA_UNROLL
  for (int i = 0; i < Run; ++i) {
    lanes::exchange<Run>(v[i], v[i + Run], lanes::All{});
    v[i] += v[i + Run];
  }
  if constexpr (Run > 1) return sum_each<Run / 2>(v);
  return v[0];
}

// Combines all lanes, and leaves the result in every lane.
template <int Run = kLanes / 2, class Combine>
HFA_INLINE Vec fold_lanes(Vec a, Combine combine) {
  Vec b = a;
  lanes::exchange<Run>(a, b, lanes::All{});
  if constexpr (Run > 1) return fold_lanes<Run / 2>(combine(a, b), combine);
  return combine(a, b);
}

HFA_INLINE float sum_lanes(Vec v) {
  return fold_lanes(v, [](Vec a, Vec b) { return a + b; })[0];
}

// e^x for x below 88, within 2e-7. Exact at 0 and -inf, and NaN stays NaN. Each step waits for the one before, so
// several vectors go through it side by side.
template <int N>
HFA_INLINE void exponentiate(Vec (&x)[N]) {
  Vec fraction[N], power[N];
  HFA_UNROLL
  for (int i = 0; i < N; ++i) {
    x[i] *= 1.44269504f;
#if defined(__AVX512F__)
    fraction[i] = _mm512_reduce_ps(x[i], _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
#else
    const Vec bounded = vmax(splat(-127.f), x[i]);  // 2^-127 has a zero exponent field, so it is built as 0
#if defined(__AVX2__)
    x[i] = _mm256_floor_ps(bounded);
#else
    const Vec nearest = (bounded + 12582912.f) - 12582912.f;
    x[i] = nearest > bounded ? nearest - 1.f : nearest;
#endif
    fraction[i] = bounded - x[i];
#endif
    power[i] = splat(0.00186714452f);
  }
  // Minimax fit of 2^f on [0, 1].
  constexpr float kTerms[] = {0.00901699972f, 0.055799935f, 0.240164444f, 0.693151312f, 1.f};
  HFA_UNROLL
  for (const float term : kTerms) {
    HFA_UNROLL
    for (int i = 0; i < N; ++i) {
      power[i] = power[i] * fraction[i] + term;
#if defined(__AVX2__)
      if constexpr (N > 1) asm volatile("" : "+v"(power[i]));  // or the compiler puts each vector's steps together again
#endif
    }
  }
  HFA_UNROLL
  for (int i = 0; i < N; ++i) {
#if defined(__AVX512F__)
    x[i] = _mm512_scalef_ps(power[i], x[i]);
#else
    // Adding 2^23 leaves the biased exponent in the low bits.
    x[i] = power[i] * (Vec)((BitVec)(x[i] + (8388608.f + 127.f)) << 23);
#endif
  }
}

HFA_INLINE Vec vexp(Vec x) {
  Vec one[] = {x};
  exponentiate(one);
  return one[0];
}

HFA_INLINE Vec vtanh(Vec x) {
  // The quotient cancels near 0, and a softcap of 50 would magnify that, so small inputs use a minimax fit.
  const Vec square = x * x;
  Vec series = square * -0.00570493396f + 0.0206390419f;
  series = series * square - 0.0537397019f;
  series = series * square + 0.13331442f;
  series = series * square - 0.333332819f;
  const Vec small = x + x * square * series, limit = splat(0.625f * 0.625f);
  if (!any_greater(square, limit)) return small;  // most logits are far below their cap
  const Vec decay = vexp(-2.f * vmax(-x, x));
  const Vec quotient = (1.f - decay) / (1.f + decay);
  return square > limit ? (x < 0.f ? -quotient : quotient) : small;
}
