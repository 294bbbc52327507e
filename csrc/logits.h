// What turns dot products into logits and logits into probabilities, shared by both tile layouts.
#pragma once

#include <math.h>

#include "operand.h"
#include "scheduler.h"

constexpr int kTileKeys = 96;

struct Interval {
  int64_t first, last;  // last is exclusive

  int64_t size() const { return last - first; }
  bool empty() const { return last <= first; }
  Interval operator&(Interval other) const { return {max(first, other.first), min(last, other.last)}; }
  Interval hull(Interval other) const {
    return empty() ? other : other.empty() ? *this : Interval{min(first, other.first), max(last, other.last)};
  }
};

struct RowId {
  int64_t batch, head, query;

  char* in(const Operand& operand, int64_t column = 0) const { return operand.address(batch, head, query, column); }
  template <class T = float>
  T& at(const Operand& operand, int64_t column = 0) const {
    return operand.at<T>(batch, head, query, column);
  }
};

// Query heads that read one KV head. Their rows are numbered query by query, so that a tile of rows spans few
// positions and wastes little along a causal diagonal.
struct HeadGroup {
  int64_t batch, kv_head, first_head, heads;

  static HeadGroup sharing_keys(const Logits& logits, int64_t index) {
    const int64_t kv_head = index % logits.kv_heads, heads = logits.heads_per_kv_head();
    return {index / logits.kv_heads, kv_head, kv_head * heads, heads};
  }
  static HeadGroup single(const Logits& logits, int64_t index) {
    const int64_t head = index % logits.heads;
    return {index / logits.heads, head / logits.heads_per_kv_head(), head, 1};
  }
  RowId row(int64_t index) const { return {batch, first_head + index % heads, index / heads}; }
};

inline Interval visible_keys(const Logits& logits, RowId row) {
  const Interval all{0, logits.keys};
  return logits.start ? all & Interval{row.at<int32_t>(logits.start), row.at<int32_t>(logits.end)} : all;
}

// Up to kTileKeys keys of one KV head.
struct KeyTile {
  HeadGroup group;
  Interval keys;
  bool has_padding = false;
  bool valid[kTileKeys];

  // Leaves out padding at either end, so a tile of nothing but padding is empty.
  KeyTile(const Logits& logits, HeadGroup of, Interval wanted) : group(of), keys(wanted) {
    if (!logits.key_valid) return;
    auto is_valid = [&](int64_t key) { return logits.key_valid.at<uint8_t>(group.batch, 0, 0, key) != 0; };
    while (!keys.empty() && !is_valid(keys.first)) ++keys.first;
    while (!keys.empty() && !is_valid(keys.last - 1)) --keys.last;
    for (int64_t i = 0; i < keys.size(); ++i) has_padding |= !(valid[i] = is_valid(keys.first + i));
  }
  bool is_padding(int64_t key) const { return has_padding && !valid[key - keys.first]; }
};

// Reads a tile's rows of k or v as fp32: in place where that is as fast, otherwise through a packed copy. Rows that are
// a multiple of 256 bytes apart would crowd a few of the cache's sets, so the copy leaves a line between them.
class KeyReader {
 public:
  KeyReader(Scratch& scratch, const Operand& source, int64_t width)
      : source_(source), width_(width), stride_(round_up(width, kLanes) + (width % 64 ? 0 : 16)),
        packed_(source ? scratch.take(kTileKeys * stride_) : nullptr) {}

  Rows read(const KeyTile& tile) {
    const char* first = source_.address(tile.group.batch, tile.group.kv_head, tile.keys.first);
    if (source_.dtype == kFloat32 && source_.stride[3] == 4 && source_.stride[2] == 4 * width_ && width_ == stride_ &&
        !tile.has_padding)
      return {reinterpret_cast<const float*>(first), width_};
    load_rows(source_, first, tile.keys.size(), width_, packed_, stride_);
    // Padding may hold NaN, which a probability of 0 would not cancel.
    for (int64_t i = 0; tile.has_padding && i < tile.keys.size(); ++i)
      if (!tile.valid[i]) memset(packed_ + i * stride_, 0, stride_ * sizeof(float));
    return {packed_, stride_};
  }

  // Calls visit(StreamedRows), for rows that are used too few times to repay a copy.
  template <class Visit>
  void stream(const KeyTile& tile, Visit visit) {
    const char* first = source_.address(tile.group.batch, tile.group.kv_head, tile.keys.first);
    const int64_t size = source_.dtype == kFloat32 ? 4 : 2, stride = source_.stride[2] / size;
    const auto* halves = reinterpret_cast<const uint16_t*>(first);
    if (source_.stride[3] != size || width_ % kLanes || tile.has_padding)
      visit(StreamedRows<kFloat32>{read(tile).data, stride_, 0});
    else if (source_.dtype == kFloat32)
      visit(StreamedRows<kFloat32>{reinterpret_cast<const float*>(first), stride, kTileKeys * stride});
    else if (source_.dtype == kBFloat16)
      visit(StreamedRows<kBFloat16>{halves, stride, kTileKeys * stride});
    else
      visit(StreamedRows<kFloat16>{halves, stride, kTileKeys * stride});
  }

  void prefetch_after(const KeyTile& tile, int64_t last_key, int64_t steps) {
    const char* next = source_.address(tile.group.batch, tile.group.kv_head, tile.keys.last);
    ahead.aim(source_, next, min(kTileKeys, last_key - tile.keys.last), width_, steps);
  }

  Prefetcher ahead;

 private:
  const Operand source_;
  const int64_t width_, stride_;
  float* const packed_;
};

// Additive masks write "hidden" as the dtype's lowest number. Anything in the lower half of the range counts.
HFA_INLINE Vec add_bias(Vec logit, Vec bias, DType dtype) {
  const float hidden = dtype == kFloat16 ? -32752.f : -1.6e38f;
  return bias <= hidden ? splat(-kInfinity) : logit + bias;
}

HFA_INLINE Vec hide_unless(IntVec visible, Vec logit) { return visible ? logit : splat(-kInfinity); }

// Rebuilds probabilities from logits.
struct RowNormalizer {
  Vec lse, residual;

  void set_lane(int lane, const Normalizer& from, RowId row) {
    const float value = row.at(from.lse);
    lse[lane] = value == -kInfinity ? kInfinity : value;  // a fully masked row gives 0, not exp(-inf + inf)
    residual[lane] = row.at(from.residual);
  }
  HFA_INLINE Vec log_probability(Vec logit) const { return logit - lse - residual; }
  HFA_INLINE Vec probability(Vec logit) const { return vexp(log_probability(logit)); }
};

// For the keys of a block that no tile covers.
inline void write_hidden(const BlockArgs& args, RowId row, Interval keys) {
  float* const cells = &row.at(args.out);
  const float hidden = args.normalizer.lse ? 0.f : -kInfinity;
  for (int64_t key = keys.first; key < keys.last; ++key) cells[key] = hidden;
}

// With t = logit - peak and e = exp(t): the sums of e, e t and e t^2 over the keys seen so far.
struct RunningSoftmax {
  Vec peak = splat(-kInfinity), sum{}, first_moment{}, second_moment{};

  HFA_INLINE Vec origin() const { return peak == -kInfinity ? Vec{} : peak; }

  // Keeps 0 * -inf out of the moments. exp is 0 long before this.
  static HFA_INLINE Vec finite(Vec t) { return vmax(splat(-200.f), t); }

  // Returns the factor by which everything accumulated so far shrinks.
  HFA_INLINE Vec raise_peak(Vec candidate) {
    const Vec previous = peak;
    peak = vmax(candidate, peak);
    const Vec shift = finite(previous - origin()), factor = vexp(shift);
    second_moment = factor * (second_moment + shift * (2.f * first_moment + shift * sum));
    first_moment = factor * (first_moment + shift * sum);
    sum *= factor;
    return factor;
  }

  // Replaces `count` vectors of logits, `stride` apart, by e.
  template <bool WithMoments>
  HFA_INLINE void absorb(float* logits, int64_t count, int64_t stride) {
    absorb<WithMoments>(logits, count, stride, [=](int64_t index, const auto& e) __attribute__((always_inline)) {
      HFA_UNROLL
      for (const Vec each : e) store(logits + index++ * stride, each);
    });
  }

  // Calls keep(index, e) instead, with arrays of e that start at even indices.
  template <bool WithMoments, class Keep>
  HFA_INLINE void absorb(const float* logits, int64_t count, int64_t stride, Keep keep) {
    const Vec base = origin();
    Vec zeroth{}, first{}, second{};
    int64_t index = 0;
    auto take = [&](auto at_once) __attribute__((always_inline)) {
      constexpr int N = decltype(at_once)::value;
      for (; count - index >= N; index += N, logits += N * stride) {
        Vec t[N], e[N];
        HFA_UNROLL
        for (int i = 0; i < N; ++i) {
          t[i] = load(logits + i * stride) - base;
          e[i] = t[i] = WithMoments ? finite(t[i]) : t[i];
        }
        exponentiate(e);
        keep(index, e);
        HFA_UNROLL
        for (int i = 0; i < N; ++i) {
          zeroth += e[i];
          if constexpr (WithMoments) {
            const Vec weighted = e[i] * t[i];
            first += weighted;
            second += weighted * t[i];
          }
        }
      }
    };
    take(std::integral_constant<int, 4>{});
    take(std::integral_constant<int, 2>{});
    take(std::integral_constant<int, 1>{});
    sum += zeroth, first_moment += first, second_moment += second;
  }
};

HFA_INLINE Vec largest(const float* logits, int64_t count, int64_t stride) {
  Vec a = splat(-kInfinity), b = a, c = a, d = a;
  for (; count >= 4; count -= 4, logits += 4 * stride) {
    a = vmax(load(logits), a), b = vmax(load(logits + stride), b);
    c = vmax(load(logits + 2 * stride), c), d = vmax(load(logits + 3 * stride), d);
  }
  for (; count > 0; --count, logits += stride) a = vmax(load(logits), a);
  return vmax(vmax(a, b), vmax(c, d));
}

// A counter-based generator: whether a cell is kept depends only on its row's two seeds and its key.
// backends/reference.py draws the same cells.
struct RowDropout {
  BitVec offset, step;
  uint32_t threshold;
  float kept;

  explicit RowDropout(const Dropout& dropout)
      : offset{}, step{}, threshold(uint32_t(dropout.probability * (1 << 24))),
        kept(dropout.probability < 1 ? 1 / (1 - dropout.probability) : 0) {}

  void set_lane(int lane, const Dropout& dropout, RowId row) {
    offset[lane] = row.at<int32_t>(dropout.seeds, 0), step[lane] = row.at<int32_t>(dropout.seeds, 1) | 1;
  }
  void set_every_lane(const Dropout& dropout, RowId row) {
    offset = BitVec{} + row.at<uint32_t>(dropout.seeds, 0), step = BitVec{} + (row.at<uint32_t>(dropout.seeds, 1) | 1);
  }
  HFA_INLINE Vec factor(IntVec key) const {
    BitVec x = offset + step * (BitVec)key;
    x = (x ^ (x >> 16)) * 0x7feb352du;
    x = (x ^ (x >> 15)) * 0x846ca68bu;
    return (x >> 8) >= threshold ? splat(kept) : Vec{};
  }
};
