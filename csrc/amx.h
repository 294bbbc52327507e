// The product of bf16 pairs on Intel's matrix units (AMX). A core has eight tile registers of 16 x 16 words, and one
// instruction multiplies two of them into a third, which is 16 times the work a cycle of fp32 vectors.
#pragma once

#include "product.h"

namespace amx {

constexpr int kSide = 16;

#if defined(HFA_EMULATE_AVX512)
inline thread_local Vec registers[8][kSide];

template <int Tile>
void zero() {
  for (Vec& row : registers[Tile]) row = Vec{};
}
template <int Tile>
void load_tile(Rows from) {
  for (int r = 0; r < kSide; ++r) registers[Tile][r] = load(from[r]);
}
template <int Tile>
void stream_tile(Rows from) {
  load_tile<Tile>(from);
}
template <int Tile>
void store_tile(float* to, int64_t stride) {
  for (int r = 0; r < kSide; ++r) store(to + r * stride, registers[Tile][r]);
}
template <int Sums, int Left, int Right>
void multiply_add() {
  for (int r = 0; r < kSide; ++r)
    for (int d = 0; d < kSide; ++d)
      registers[Sums][r] = add_pair_products(registers[Sums][r], ((BitVec)registers[Left][r])[d], registers[Right][d]);
}

struct Configured {
  explicit Configured(bool) {}
};
#else
// Not the compiler's intrinsics: GCC's do not say that they read memory, so it drops or delays the writes before them.
template <int Tile>
HFA_INLINE void zero() {
  asm volatile("tilezero %%tmm%c0" ::"i"(Tile));
}
template <int Tile>
HFA_INLINE void load_tile(Rows from) {
  asm volatile("tileloadd (%0,%1,4), %%tmm%c2" ::"r"(from.data), "r"(from.stride), "i"(Tile) : "memory");
}
// For a tile that should not push the others out of the first-level cache.
template <int Tile>
HFA_INLINE void stream_tile(Rows from) {
  asm volatile("tileloaddt1 (%0,%1,4), %%tmm%c2" ::"r"(from.data), "r"(from.stride), "i"(Tile) : "memory");
}
template <int Tile>
HFA_INLINE void store_tile(float* to, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,4)" ::"r"(to), "r"(stride), "i"(Tile) : "memory");
}
template <int Sums, int Left, int Right>
HFA_INLINE void multiply_add() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(Left), "i"(Right));
}

// Gives this thread's registers their shape. It puts the earlier shapes back, since torch remembers which it last set.
class Configured {
 public:
  explicit Configured(bool is_needed) : is_needed_(is_needed) {
    if (!is_needed_) return;
    Shapes ours{};
    ours.palette = 1;
    for (int tile = 0; tile < 8; ++tile) ours.row_bytes[tile] = sizeof(Vec), ours.rows[tile] = kSide;
    asm volatile("sttilecfg %0" : "=m"(earlier_));
    asm volatile("ldtilecfg %0" ::"m"(ours));
  }
  Configured(const Configured&) = delete;
  ~Configured() {
    if (is_needed_) asm volatile("ldtilecfg %0" ::"m"(earlier_));
  }

 private:
  struct alignas(64) Shapes {
    uint8_t palette, reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  } earlier_;
  const bool is_needed_;
};
#endif

// Up to 2 x 2 tiles of a product. Registers 0 to 3 hold the sums, 4 and 5 the left factor, and 6 and 7 the right.
template <bool Adds, bool IsTall, bool IsWide>
HFA_INLINE void block(Rows left, Rows right, int64_t depth, float* sums, int64_t stride) {
  float* const lower = sums + kSide * stride;
  Adds ? load_tile<0>({sums, stride}) : zero<0>();
  if (IsWide) Adds ? load_tile<1>({sums + kSide, stride}) : zero<1>();
  if (IsTall) Adds ? load_tile<2>({lower, stride}) : zero<2>();
  if (IsTall && IsWide) Adds ? load_tile<3>({lower + kSide, stride}) : zero<3>();
  for (int64_t d = 0; d < depth; d += kSide) {
    stream_tile<4>({left.data + d, left.stride});
    load_tile<6>(right.from(d));
    multiply_add<0, 4, 6>();
    if (IsWide) load_tile<7>({right[d] + kSide, right.stride}), multiply_add<1, 4, 7>();
    if (IsTall) stream_tile<5>({left[kSide] + d, left.stride}), multiply_add<2, 5, 6>();
    if (IsTall && IsWide) multiply_add<3, 5, 7>();
  }
  store_tile<0>(sums, stride);
  if (IsWide) store_tile<1>(sums + kSide, stride);
  if (IsTall) store_tile<2>(lower, stride);
  if (IsTall && IsWide) store_tile<3>(lower + kSide, stride);
}

template <bool Adds, bool IsTall>
HFA_INLINE void band(Rows left, Rows right, int64_t depth, int64_t vectors, float* sums, int64_t stride) {
  for (; vectors > 1; vectors -= 2, right.data += 2 * kSide, sums += 2 * kSide)
    block<Adds, IsTall, true>(left, right, depth, sums, stride);
  if (vectors) block<Adds, IsTall, false>(left, right, depth, sums, stride);
}

// Sums go straight from the registers to their place: vector instructions hardly overlap with these, so a copy would cost
// as much as a short product. Whole tiles are read, so `depth` is a multiple of kSide, and memory follows `left`.
template <bool Adds>
__attribute__((noinline)) void product(Rows left, Rows right, int64_t height, int64_t depth, int64_t vectors, float* sums,
                                       int64_t stride, Prefetcher* ahead) {
  int64_t row = 0;
  for (; height - row >= 2 * kSide; row += 2 * kSide) {
    if (ahead) ahead->step(2 * kSide / kRegisterRows + 1);
    band<Adds, true>(left.from(row), right, depth, vectors, sums + row * stride, stride);
  }
  if (height - row >= kSide)
    band<Adds, false>(left.from(row), right, depth, vectors, sums + row * stride, stride), row += kSide;
  for (int64_t v = 0; row < height && v < vectors; ++v) {
    alignas(64) float last_rows[kSide * kSide];
    block<false, false, false>(left.from(row), {right.data + v * kSide, right.stride}, depth, last_rows, kSide);
    for (int64_t r = row; r < height; ++r) {
      float* const target = sums + r * stride + v * kSide;
      const Vec sum = load(last_rows + (r - row) * kSide);
      store(target, Adds ? load(target) + sum : sum);
    }
  }
}

// The outputs of product.h.
HFA_INLINE void multiply(Rows left, Rows right, int64_t height, int64_t depth, int64_t vectors, Assign to,
                         Prefetcher* ahead) {
  product<false>(left, right, height, depth, vectors, to.data, to.stride, ahead);
}

HFA_INLINE void multiply(Rows left, Rows right, int64_t height, int64_t depth, int64_t vectors, Accumulate to,
                         Prefetcher* ahead) {
  product<true>(left, right, height, depth, vectors, to.data, to.stride, ahead);
}

HFA_INLINE void rescale(float* column, int64_t height, int64_t stride, Vec factor) {
  _Pragma("GCC unroll 4")
  for (; height > 0; --height, column += stride) store(column, load(column) * factor);
}

HFA_INLINE void multiply(Rows left, Rows right, int64_t height, int64_t depth, int64_t vectors, AssignScaled to,
                         Prefetcher* ahead) {
  multiply(left, right, height, depth, vectors, Assign{to.data, to.stride}, ahead);
  for (int64_t v = 0; to.scale != 1 && v < vectors; ++v) rescale(to.data + v * kSide, height, to.stride, splat(to.scale));
}

HFA_INLINE void multiply(Rows left, Rows right, int64_t height, int64_t depth, int64_t vectors, RescaleAndAccumulate to,
                         Prefetcher* ahead) {
  for (int64_t v = 0; v < vectors; ++v)
    if (any_greater(splat(1.f), to.factors[v])) rescale(to.data + v * kSide, height, to.stride, to.factors[v]);
  multiply(left, right, height, depth, vectors, Accumulate{to.data, to.stride}, ahead);
}

}  // namespace amx
