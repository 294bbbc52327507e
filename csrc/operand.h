// Moving data between tensors of any dtype and stride and the kernels' fp32 tiles.
#pragma once

#include <type_traits>

#include "abi.h"
#include "simd.h"

HFA_INLINE Vec widen_bfloat16(HalfVec bits) {
#if defined(__AVX512F__)
  return (Vec)((BitVec)_mm512_cvtepu16_epi32((__m256i)bits) << 16);
#elif defined(__AVX2__)
  return (Vec)((BitVec)_mm256_cvtepu16_epi32((__m128i)bits) << 16);
#else
  return (Vec)(__builtin_convertvector(bits, BitVec) << 16);
#endif
}

HFA_INLINE Vec widen_float16(HalfVec bits) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps((__m256i)bits);
#elif defined(__AVX2__)
  return _mm256_cvtph_ps((__m128i)bits);
#else
  const BitVec wide = __builtin_convertvector(bits, BitVec);
  const BitVec magnitude = wide & 0x7fff;
  const Vec normal = (Vec)((magnitude << 13) + ((127 - 15) << 23));
  const Vec subnormal = __builtin_convertvector((IntVec)magnitude, Vec) * 0x1p-24f;
  const Vec not_finite = (Vec)((magnitude << 13) | 0x7f800000);
  const Vec value = magnitude < 0x400 ? subnormal : magnitude < 0x7c00 ? normal : not_finite;
  return (Vec)((BitVec)value | ((wide & 0x8000) << 16));
#endif
}

template <class V>
HFA_INLINE V gather(const char* source, int64_t stride, int64_t count) {
  V v{};
  constexpr int64_t kSize = sizeof v[0];
  if (__builtin_expect(stride == kSize && count >= kLanes, 1)) return load<V>(source);
  char bytes[sizeof v] = {};
  for (int64_t i = 0; i < min(count, kLanes); ++i) memcpy(bytes + i * kSize, source + i * stride, kSize);
  return load<V>(bytes);
}

// Up to kLanes of the `count` columns at `source`, as floats. The other lanes are 0.
HFA_INLINE Vec load_columns(DType dtype, const char* source, int64_t stride, int64_t count) {
  if (dtype == kFloat32) return gather<Vec>(source, stride, count);
  if (dtype == kBool)
    return __builtin_convertvector(__builtin_convertvector(gather<ByteVec>(source, stride, count), IntVec), Vec);
  const HalfVec bits = gather<HalfVec>(source, stride, count);
  return dtype == kBFloat16 ? widen_bfloat16(bits) : widen_float16(bits);
}

HFA_INLINE void store_columns(float* target, Vec v, int64_t count) {
  if (count >= kLanes) return store(target, v);
  for (int64_t i = 0; i < count; ++i) target[i] = v[i];
}

// Rounds to the nearest bf16, and to the even one of two.
HFA_INLINE void store_columns(uint16_t* target, Vec v, int64_t count) {
  const BitVec bits = (BitVec)v, rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  const HalfVec halves = __builtin_convertvector(v == v ? rounded : BitVec{} + 0x7fc0, HalfVec);
  if (count >= kLanes) return (void)memcpy(target, &halves, sizeof halves);
  for (int64_t i = 0; i < count; ++i) target[i] = halves[i];
}

// Writes `width` columns, then zeros up to a whole number of vectors.
HFA_INLINE void load_row(const Operand& from, const char* row, int64_t width, float* target, float scale = 1.f) {
  const DType dtype = from.dtype;
  const int64_t stride = from.stride[3];
  for (int64_t c = 0; c < width; c += kLanes)
    store(target + c, scale * load_columns(dtype, row + c * stride, stride, width - c));
}

template <DType Type>
HFA_INLINE void load_whole_vectors(const char* row, int64_t row_stride, int64_t rows, int64_t width, float* target,
                                   int64_t stride) {
  constexpr int64_t kSize = Type == kFloat32 ? 4 : 2;
  for (; rows > 0; --rows, row += row_stride, target += stride) {
    _Pragma("GCC unroll 4")
    for (int64_t c = 0; c < width; c += kLanes) store(target + c, load_columns(Type, row + c * kSize, kSize, kLanes));
  }
}

// As load_row, for rows that are `stride` apart in `target`.
inline void load_rows(const Operand& from, const char* row, int64_t rows, int64_t width, float* target, int64_t stride) {
  if (width % kLanes || from.stride[3] != (from.dtype == kFloat32 ? 4 : 2))
    for (int64_t i = 0; i < rows; ++i) load_row(from, row + i * from.stride[2], width, target + i * stride);
  else if (from.dtype == kFloat32)
    load_whole_vectors<kFloat32>(row, from.stride[2], rows, width, target, stride);
  else if (from.dtype == kBFloat16)
    load_whole_vectors<kBFloat16>(row, from.stride[2], rows, width, target, stride);
  else
    load_whole_vectors<kFloat16>(row, from.stride[2], rows, width, target, stride);
}

// fp32 rows that can be read in whole vectors.
struct Rows {
  const float* data;
  int64_t stride;

  const float* operator[](int64_t row) const { return data + row * stride; }
  Rows from(int64_t row) const { return {(*this)[row], stride}; }
  static HFA_INLINE Vec vector_at(const float* first) { return load(first); }
  HFA_INLINE void prefetch(const float*, int) const {}
};

// Rows that are read once, where they lie. Reading a place fetches the same place `ahead` elements on, so that
// memory is busy for as long as the arithmetic is.
template <DType Type>
struct StreamedRows {
  using Element = std::conditional_t<Type == kFloat32, float, uint16_t>;
  static constexpr int kPerLine = 64 / sizeof(Element);
  const Element* data;
  int64_t stride, ahead;

  const Element* operator[](int64_t row) const { return data + row * stride; }
  static HFA_INLINE Vec vector_at(const Element* first) {
    return load_columns(Type, reinterpret_cast<const char*>(first), sizeof(Element), kLanes);
  }
  HFA_INLINE void prefetch(const Element* first, int elements) const {
    for (int i = 0; i < elements; i += kPerLine) __builtin_prefetch(first + ahead + i, 0, 2);
  }
};

// Brings rows that will be needed next into the cache, a few lines at a time between stretches of arithmetic.
class Prefetcher {
 public:
  void aim(const Operand& from, const char* first_row, int64_t rows, int64_t width, int64_t steps) {
    const bool adjacent = from.stride[3] <= 4;
    row_ = first_row, rows_left_ = adjacent ? rows : 0, row_stride_ = from.stride[2];
    row_bytes_ = width * from.stride[3], rows_per_step_ = ceil_div(rows, max(steps, 1));
  }
  HFA_INLINE void step(int64_t steps = 1) {
    for (int64_t i = min(steps * rows_per_step_, rows_left_); i > 0; --i, --rows_left_, row_ += row_stride_)
      for (int64_t offset = 0; offset < row_bytes_; offset += 64) __builtin_prefetch(row_ + offset, 0, 2);
  }

 private:
  const char* row_ = nullptr;
  int64_t rows_left_ = 0, row_stride_ = 0, row_bytes_ = 0, rows_per_step_ = 0;
};
