// The register-tiled matrix product behind every kernel.
#pragma once

#include "operand.h"

constexpr int kRegisterRows = 6;

// The left factor, read one scalar at a time, so that either axis may be the adjacent one.
struct Scalars {
  const float* data;
  int64_t row_stride, depth_stride;

  static HFA_INLINE Vec multiply_add(Vec sum, const float* scalar, Vec column) { return sum + splat(*scalar) * column; }
};

HFA_INLINE Scalars by_rows(Rows rows) { return {rows.data, rows.stride, 1}; }
HFA_INLINE Scalars by_columns(Rows rows) { return {rows.data, 1, rows.stride}; }

// What becomes of each vector of a product.
struct Assign {
  float* data;
  int64_t stride;
  HFA_INLINE void operator()(int64_t row, int64_t vector, Vec sum) const {
    store(data + row * stride + vector * kLanes, sum);
  }
};

struct AssignScaled {
  float* data;
  int64_t stride;
  float scale;
  HFA_INLINE void operator()(int64_t row, int64_t vector, Vec sum) const {
    store(data + row * stride + vector * kLanes, sum * scale);
  }
};

struct Accumulate {
  float* data;
  int64_t stride;
  HFA_INLINE void operator()(int64_t row, int64_t vector, Vec sum) const {
    float* target = data + row * stride + vector * kLanes;
    store(target, load(target) + sum);
  }
};

struct RescaleAndAccumulate {
  float* data;
  int64_t stride;
  const Vec* factors;
  HFA_INLINE void operator()(int64_t row, int64_t vector, Vec sum) const {
    float* target = data + row * stride + vector * kLanes;
    store(target, load(target) * factors[vector] + sum);
  }
};

namespace detail {

template <int Height, int Vectors, class Left, class Right, class Output>
HFA_INLINE void register_tile(Left a, Right b, int64_t depth, int64_t row, int64_t vector, Output output) {
  Vec sums[Height][Vectors] = {};
  const float* left = a.data + row * a.row_stride;
  auto* right = b.data + vector * kLanes;
  _Pragma("GCC unroll 2")
  for (int64_t d = 0; d < depth; ++d, left += a.depth_stride, right += b.stride) {
    b.prefetch(right, Vectors * kLanes);
    Vec columns[Vectors];
    HFA_UNROLL
    for (int v = 0; v < Vectors; ++v) columns[v] = Right::vector_at(right + v * kLanes);
    HFA_UNROLL
    for (int r = 0; r < Height; ++r) {
      HFA_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[r][v] = Left::multiply_add(sums[r][v], left + r * a.row_stride, columns[v]);
    }
  }
  HFA_UNROLL
  for (int r = 0; r < Height; ++r) {
    HFA_UNROLL
    for (int v = 0; v < Vectors; ++v) output(row + r, vector + v, sums[r][v]);
  }
}

template <int Vectors, class Left, class Right, class Output>
__attribute__((noinline)) void panel(Left a, Right b, int64_t height, int64_t depth, int64_t vector, Output output,
                                     Prefetcher* ahead) {
  int64_t row = 0;
  // Eight rows end as 4 + 4, because a tile of 2 has too few independent sums to fill the pipeline.
  for (; height - row >= kRegisterRows && height - row != 8; row += kRegisterRows) {
    if (ahead) ahead->step();
    register_tile<kRegisterRows, Vectors>(a, b, depth, row, vector, output);
  }
  for (; height - row >= 4; row += 4) register_tile<4, Vectors>(a, b, depth, row, vector, output);
  if (height - row == 3) register_tile<3, Vectors>(a, b, depth, row, vector, output);
  if (height - row == 2) register_tile<2, Vectors>(a, b, depth, row, vector, output);
  if (height - row == 1) register_tile<1, Vectors>(a, b, depth, row, vector, output);
}

}  // namespace detail

// [height, depth] times [depth, vectors * kLanes].
template <int Widest = kTileVectors, class Left, class Right, class Output>
HFA_INLINE void multiply(Left a, Right b, int64_t height, int64_t depth, int64_t vectors, Output output,
                         Prefetcher* ahead = nullptr, int64_t vector = 0) {
  for (; vectors - vector >= Widest; vector += Widest)
    detail::panel<Widest>(a, b, height, depth, vector, output, ahead);
  if constexpr (Widest > 1) multiply<Widest - 1>(a, b, height, depth, vectors, output, ahead, vector);
}
