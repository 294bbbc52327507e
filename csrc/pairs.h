// bf16 dot products: each 32-bit lane holds two neighbours along the summed axis, so one instruction does two
// multiply-adds. Products are exact and sums are fp32, so logits lose nothing. Weights are rounded before they meet v.
#pragma once

#include "logits.h"
#include "product.h"

#if defined(__AVX512BF16__) || defined(HFA_EMULATE_AVX512)
constexpr bool kHasPairs = true;
#else
constexpr bool kHasPairs = false;
#endif

// A left factor whose scalars, like the right factor's lanes, are pairs.
struct ScalarPairs : Scalars {
  static HFA_INLINE Vec multiply_add(Vec sum, const float* scalar, Vec column) {
    const BitVec pair = BitVec{} + load<uint32_t>(scalar);
#if defined(__AVX512BF16__)
    return _mm512_dpbf16_ps(sum, (__m512bh)pair, (__m512bh)column);
#else
    sum += (Vec)(pair & 0xffff0000) * (Vec)((BitVec)column & 0xffff0000);
    return sum + (Vec)(pair << 16) * (Vec)((BitVec)column << 16);
#endif
  }
};

// Of floats that are whole bf16 numbers.
HFA_INLINE Vec as_pair(Vec first, Vec second) { return (Vec)((BitVec)first >> 16 | ((BitVec)second & 0xffff0000)); }

// Rounds `count` vectors, `stride` apart, to pairs in place. With `is_odd` the first is the second half of its pair.
HFA_INLINE void round_to_pairs(float* weights, int64_t count, int64_t stride, bool is_odd) {
  auto rounded = [=](int64_t i) { return (Vec)(load<BitVec>(weights + i * stride) + 0x8000); };
  float* target = weights;
  int64_t i = 0;
  if (is_odd) store(target, as_pair(Vec{}, rounded(i++))), target += stride;
  for (; i + 1 < count; i += 2, target += stride) store(target, as_pair(rounded(i), rounded(i + 1)));
  if (i < count) store(target, as_pair(rounded(i), Vec{}));
}

// Packs a tile of bf16 k or v.
class PairReader {
 public:
  PairReader(Scratch& scratch, const Operand& source, int64_t width, bool is_needed)
      : source_(source), width_(width), stride_(round_up(width, kLanes)),
        packed_(is_needed ? scratch.take(kTileKeys * stride_) : nullptr) {}

  // [key][pair of columns]
  Rows along_columns(const KeyTile& tile) {
    const int64_t pairs = ceil_div(width_, 2);
    for (int64_t j = 0; j < tile.keys.size(); ++j) {
      char* const target = reinterpret_cast<char*>(packed_ + j * pairs);
      const char* const source = row(tile, j);
      if (source_.stride[3] == 2)
        memcpy(target, source, 2 * width_);
      else
        for (int64_t c = 0; c < width_; ++c) memcpy(target + 2 * c, source + c * source_.stride[3], 2);
      if (width_ % 2) memset(target + 2 * width_, 0, 2);
    }
    return {packed_, pairs};
  }

  // [pair of keys][column], with zeros for padding, which may hold NaN.
  Rows along_keys(const KeyTile& tile) {
    auto columns = [&](int64_t j, int64_t c) {
      if (j == tile.keys.size() || tile.is_padding(tile.keys.first + j)) return Vec{};
      return load_columns(kBFloat16, row(tile, j) + c * source_.stride[3], source_.stride[3], width_ - c);
    };
    for (int64_t j = 0; j < tile.keys.size(); j += 2)
      for (int64_t c = 0; c < width_; c += kLanes)
        store(packed_ + j / 2 * stride_ + c, as_pair(columns(j, c), columns(j + 1, c)));
    return {packed_, stride_};
  }

 private:
  const char* row(const KeyTile& tile, int64_t j) const {
    return source_.address(tile.group.batch, tile.group.kv_head, tile.keys.first + j);
  }

  const Operand source_;
  const int64_t width_, stride_;
  float* const packed_;
};
