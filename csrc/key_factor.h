// A tile of k or v as the left factor of a sweep's products, in fp32 or in bf16 pairs.
#pragma once

#include "logits.h"
#include "pairs.h"

constexpr int kTileRows = kTileVectors * kLanes;

// One vector of a transposed tile, [column][kTileRows].
HFA_INLINE float* cell(float* tile, int64_t column, int vector) { return tile + column * kTileRows + vector * kLanes; }

// Rounds the weights of keys from `first`, which is even, into a column of pairs. A last, lone key is paired with 0.
template <int N>
HFA_INLINE void store_pairs(float* column, int64_t first, const Vec (&weights)[N]) {
  HFA_UNROLL
  for (int i = 0; i < N; i += 2)
    store(column + (first / 2 + i / 2) * kTileRows, rounded_pair(weights[i], i + 1 < N ? weights[i + 1] : Vec{}));
}

// Does so in place, for a column of `count` weights.
inline void round_to_pairs(float* column, int64_t count) {
  int64_t key = 0;
  for (; key + 1 < count; key += 2) store_pairs(column, key, {load(cell(column, key, 0)), load(cell(column, key + 1, 0))});
  if (key < count) store_pairs(column, key, {load(cell(column, key, 0))});
}

class KeyFactor {
 public:
  KeyFactor(Scratch& scratch, const Operand& source, int64_t width, bool in_pairs)
      : source_(source), width_(width), words_(round_up(depth_in_pairs(width), kLanes)), in_pairs_(in_pairs),
        reader_(scratch, source, width), by_key_(in_pairs ? scratch.take((kTileKeys + kLanes) * words_) : nullptr),
        by_column_(in_pairs ? scratch.take(2 * words_ * kKeyWords) : nullptr) {}

  bool in_pairs() const { return kHasPairs && in_pairs_; }

  // `steps` is about how many register tiles will be multiplied before the next tile of keys is needed.
  void read(const KeyTile& tile, int64_t last_key, int64_t steps) {
    if (!source_) return;
    keys_ = tile.keys, is_transposed_ = false;
    rows_ = in_pairs() ? pack(tile) : reader_.read(tile);
    reader_.prefetch_after(tile, last_key, steps);
  }

  // [keys, width] times `right` [width or its pairs][kTileRows].
  template <class Output>
  HFA_INLINE void times(Interval keys, const float* right, int vectors, Output output) {
    const Rows left = rows_.from(keys.first - keys_.first);
    if (in_pairs())
      multiply_pairs(left, {right, kTileRows}, keys.size(), depth_in_pairs(width_), vectors, output, &reader_.ahead);
    else
      multiply(by_rows(left), Rows{right, kTileRows}, keys.size(), width_, vectors, output, &reader_.ahead);
  }

  // [width, keys] times `weights` [keys or their pairs][kTileRows].
  template <class Output>
  HFA_INLINE void transposed_times(Interval keys, float* weights, int vectors, Output output) {
    const int64_t skipped = keys.first - keys_.first;
    const Rows right{weights, kTileRows};
    if (!in_pairs())
      return multiply(by_columns(rows_.from(skipped)), right, width_, keys.size(), vectors, output, &reader_.ahead);
    if (!is_transposed_) transpose_pairs();
    const int64_t depth = depth_in_pairs(keys.size());
    for (int64_t pair = ceil_div(keys.size(), 2); pair < depth; ++pair)
      for (int v = 0; v < vectors; ++v) store(cell(weights, pair, v), Vec{});
    multiply_pairs({by_column_ + skipped / 2, kKeyWords}, right, width_, depth, vectors, output, &reader_.ahead);
  }

 private:
  // A product that starts within the tile runs on past its end.
  static constexpr int64_t kKeyWords = kTileKeys / 2 + kLanes;

  // [key][pair of columns], with zeros for padding, which may hold NaN.
  Rows pack(const KeyTile& tile) {
    const int64_t stride = source_.stride[3];
    for (int64_t key = keys_.first; key < keys_.last; ++key) {
      const char* const row = source_.address(tile.group.batch, tile.group.kv_head, key);
      const int64_t columns = tile.is_padding(key) ? 0 : width_;
      float* const target = by_key_ + (key - keys_.first) * words_;
      for (int64_t w = 0; w < words_; w += kLanes)
        store(target + w, load_pairs(row + 2 * w * stride, stride, columns - 2 * w));
    }
    return {by_key_, words_};
  }

  // [column][pair of keys], with zeros after the last key.
  void transpose_pairs() {
    const int64_t count = keys_.size(), filled = round_up(ceil_div(count, 2), kLanes);
    for (int64_t w = 0; w < words_; w += kLanes)
      for (int64_t pair = 0; pair < filled; pair += kLanes)
        for (int half = 0; half < 2; ++half) {
          auto column = [&](int64_t key) {
            return key < count ? (Vec)(load<BitVec>(rows_[key] + w) << (half ? 0 : 16)) : Vec{};
          };
          Vec block[kLanes];
          HFA_UNROLL
          for (int i = 0; i < kLanes; ++i) block[i] = as_pair(column(2 * (pair + i)), column(2 * (pair + i) + 1));
          transpose(block);
          HFA_UNROLL
          for (int i = 0; i < kLanes; ++i) store(by_column_ + (2 * (w + i) + half) * kKeyWords + pair, block[i]);
        }
    for (int64_t c = 0; c < width_; ++c) store(by_column_ + c * kKeyWords + filled, Vec{});
    is_transposed_ = true;
  }

  const Operand source_;
  const int64_t width_, words_;
  const bool in_pairs_;
  KeyReader reader_;
  float *const by_key_, *const by_column_;
  Interval keys_{};
  Rows rows_{};
  bool is_transposed_ = false;
};
