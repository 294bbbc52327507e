// Products in bf16: each 32-bit word holds two neighbours along the summed axis, so one instruction does two
// multiply-adds for each. Products are exact and sums are fp32, so logits lose nothing. Weights, and their gradients, are
// rounded before they enter a product.
#pragma once

#include "product.h"

#if defined(__AVX512BF16__) || defined(HFA_EMULATE_AVX512)
constexpr bool kHasPairs = true;
#else
constexpr bool kHasPairs = false;
#endif

#if defined(HFA_AMX)
#include "amx.h"

using PairUnits = amx::Configured;
constexpr bool kHasAmx = true;
#else
struct PairUnits {
  explicit PairUnits(bool) {}
};
constexpr bool kHasAmx = false;
#endif

inline bool go_in_pairs(const Operand& a, const Operand& b) {
  return kHasPairs && a && b && a.dtype == kBFloat16 && b.dtype == kBFloat16;
}

// The depth of a product over so many terms. Both factors have zeros after the last term.
constexpr int64_t depth_in_pairs(int64_t terms) { return round_up(ceil_div(terms, 2), kHasAmx ? kLanes : 1); }

// A left factor whose scalars, like the right factor's lanes, are pairs.
struct ScalarPairs : Scalars {
  static HFA_INLINE Vec multiply_add(Vec sum, const float* scalar, Vec column) {
    return add_pair_products(sum, load<uint32_t>(scalar), column);
  }
};

// [height, depth] times [depth, vectors * kLanes]. The thread holds a PairUnits, and kLanes spare rows follow `left`.
template <class Output>
HFA_INLINE void multiply_pairs(Rows left, Rows right, int64_t height, int64_t depth, int64_t vectors, Output output,
                               Prefetcher* ahead = nullptr) {
#if defined(HFA_AMX)
  amx::multiply(left, right, height, depth, vectors, output, ahead);
#else
  if constexpr (kHasPairs) multiply(ScalarPairs{by_rows(left)}, right, height, depth, vectors, output, ahead);
#endif
}

// The upper halves of two floats, which are all of a bf16 number.
HFA_INLINE Vec as_pair(Vec first, Vec second) { return (Vec)((BitVec)first >> 16 | ((BitVec)second & 0xffff0000)); }

HFA_INLINE Vec rounded_pair(Vec first, Vec second) {
  return as_pair((Vec)((BitVec)first + 0x8000), (Vec)((BitVec)second + 0x8000));
}

// Up to kLanes pairs from the `count` bf16 numbers at `source`. The rest is 0.
HFA_INLINE Vec load_pairs(const char* source, int64_t stride, int64_t count) {
  if (__builtin_expect(stride == 2 && count >= 2 * kLanes, 1)) return load(source);
  const HalfVec halves[] = {gather<HalfVec>(source, stride, count),
                            gather<HalfVec>(source + kLanes * stride, stride, count - kLanes)};
  return load(halves);
}
