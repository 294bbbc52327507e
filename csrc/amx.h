// The product of bf16 pairs on Intel's matrix units (AMX). A core has eight tile registers of 16 x 16 words, and one
// instruction multiplies two of them into a third, which is 16 times the work a cycle of fp32 vectors.
#pragma once

#include "operand.h"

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

constexpr int kBlock = 2 * kSide;

// Up to 2 x 2 tiles of a product, into `sums` [kBlock][kBlock]. Registers 0 to 3 hold sums, 4 and 5 the left factor, and
// 6 and 7 the right.
template <bool IsTall, bool IsWide>
HFA_INLINE void block(Rows left, Rows right, int64_t depth, float* sums) {
  zero<0>();
  if (IsWide) zero<1>();
  if (IsTall) zero<2>();
  if (IsTall && IsWide) zero<3>();
  for (int64_t d = 0; d < depth; d += kSide) {
    load_tile<4>({left.data + d, left.stride});
    load_tile<6>(right.from(d));
    multiply_add<0, 4, 6>();
    if (IsWide) load_tile<7>({right[d] + kSide, right.stride}), multiply_add<1, 4, 7>();
    if (IsTall) load_tile<5>({left[kSide] + d, left.stride}), multiply_add<2, 5, 6>();
    if (IsTall && IsWide) multiply_add<3, 5, 7>();
  }
  store_tile<0>(sums, kBlock);
  if (IsWide) store_tile<1>(sums + kSide, kBlock);
  if (IsTall) store_tile<2>(sums + kSide * kBlock, kBlock);
  if (IsTall && IsWide) store_tile<3>(sums + kSide * kBlock + kSide, kBlock);
}

// As `multiply`. Whole tiles are read, so `depth` is a multiple of kSide, and memory follows the left factor's last row.
template <class Output>
__attribute__((noinline)) void multiply(Rows left, Rows right, int64_t height, int64_t depth, int64_t vectors,
                                        Output output, Prefetcher* ahead) {
  struct Place {
    int64_t row, rows, vector;
    bool is_wide;
  } waiting{};
  alignas(64) float buffers[2][kBlock * kBlock];
  float *current = buffers[0], *previous = buffers[1];
  auto hand_over = [&]() __attribute__((always_inline)) {
    _Pragma("GCC unroll 4")
    for (int64_t r = 0; r < waiting.rows; ++r) {
      output(waiting.row + r, waiting.vector, load(previous + r * kBlock));
      if (waiting.is_wide) output(waiting.row + r, waiting.vector + 1, load(previous + r * kBlock + kSide));
    }
  };
  for (int64_t row = 0; row < height; row += kBlock)
    for (int64_t vector = 0; vector < vectors; vector += 2) {
      const bool is_tall = height - row > kSide, is_wide = vectors - vector > 1;
      const Rows a = left.from(row), b{right.data + vector * kLanes, right.stride};
      if (is_tall)
        is_wide ? block<true, true>(a, b, depth, current) : block<true, false>(a, b, depth, current);
      else
        is_wide ? block<false, true>(a, b, depth, current) : block<false, false>(a, b, depth, current);
      // The vector units take the block before this one, while the matrix units are busy.
      hand_over();
      for (int step = 0; ahead && step < 3; ++step) ahead->step();
      waiting = {row, min(kBlock, height - row), vector, is_wide};
      std::swap(current, previous);
    }
  hand_over();
}

}  // namespace amx
