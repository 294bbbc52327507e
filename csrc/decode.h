// The forward pass and blocks of probabilities for a few rows, as in decoding. Lanes over rows would be mostly
// empty, so here a tile is [row][key] and lanes run over keys. All heads that share a KV head sit in one tile, so
// k and v are read once, and a long context is split among threads.
#pragma once

#include "kept_keys.h"
#include "logits.h"
#include "product.h"
#include "row_totals.h"

constexpr int kFewRows = kLanes == 16 ? 12 : 8;

inline bool has_few_rows(const Logits& logits) { return logits.queries * logits.heads_per_kv_head() <= kFewRows; }

struct SplitPlan {
  int64_t threads, groups, rows, split_keys, splits;

  SplitPlan(const Job& job, const Logits& logits)
      : threads(useful_threads(job, logits)), groups(logits.batch * logits.kv_heads),
        rows(logits.queries * logits.heads_per_kv_head()) {
    const int64_t wanted = threads > 1 ? ceil_div(4 * threads, groups) : 1;
    split_keys = round_up(max(ceil_div(logits.keys, wanted), 2 * kTileKeys), kTileKeys);
    splits = max(ceil_div(logits.keys, split_keys), 1);
  }
  int64_t tasks() const { return groups * splits; }
};

constexpr int kRowsAtOnce = 4;

// `Height` queries with `count` keys, into rows that are kTileKeys apart. A step makes one vector of products.
template <int Height, class Keys>
__attribute__((noinline)) void dot_products(const float* queries, Keys k, int64_t width, int64_t count, float* out) {
  constexpr int kKeys = kLanes / (Height == 3 ? 4 : Height);
  int64_t j = 0;
  for (; j + kKeys <= count; j += kKeys) {
    Vec sums[kLanes] = {};
    _Pragma("GCC unroll 2")
    for (int64_t d = 0; d < width; d += kLanes) {
      HFA_UNROLL
      for (int key = 0; key < kKeys; ++key) {
        k.prefetch(k[j + key] + d, kLanes);
        const Vec columns = Keys::vector_at(k[j + key] + d);
        HFA_UNROLL
        for (int r = 0; r < Height; ++r) sums[r * kKeys + key] += load(queries + r * width + d) * columns;
      }
    }
    float products[kLanes];
    store(products, sum_each(sums));
    HFA_UNROLL
    for (int r = 0; r < Height; ++r) memcpy(out + r * kTileKeys + j, products + r * kKeys, kKeys * sizeof(float));
  }
  for (; j < count; ++j)
    for (int r = 0; r < Height; ++r) {
      Vec sum{};
      for (int64_t d = 0; d < width; d += kLanes) sum += load(queries + r * width + d) * Keys::vector_at(k[j] + d);
      out[r * kTileKeys + j] = sum_lanes(sum);
    }
}

// Up to a tile of keys as [width][kTileKeys]. The last key is repeated up to a whole vector.
template <class Keys>
__attribute__((noinline)) void transpose_keys(Keys k, int64_t width, int64_t count, float* out) {
  for (int64_t j = 0; j < count; j += kLanes)
    for (int64_t d = 0; d < width; d += kLanes) {
      Vec block[kLanes];
      HFA_UNROLL
      for (int key = 0; key < kLanes; ++key) {
        const auto* from = k[min(j + key, count - 1)] + d;
        k.prefetch(from, kLanes);
        block[key] = Keys::vector_at(from);
      }
      transpose(block);
      HFA_UNROLL
      for (int i = 0; i < kLanes; ++i) store(out + (d + i) * kTileKeys + j, block[i]);
    }
}

// A sweep adds up a dot product term by term. A few rows of its map must be read so too, or their last bits would differ
// from those of a larger read, and a maximum taken from one would match no cell of the other.
enum class Summing { kFastest, kAsASweep };

class FewRows {
 public:
  FewRows(Scratch& scratch, const Logits& logits, const SplitPlan& plan, Summing summing)
      : logits_(logits), plan_(plan), width_(round_up(logits.head_size, kLanes)),
        key_reader_(scratch, logits.k, logits.head_size), queries_(scratch.take(kFewRows * width_)),
        tile_(scratch.take(kFewRows * kTileKeys)),
        transposed_(summing == Summing::kAsASweep ? scratch.take(width_ * kTileKeys) : nullptr),
        sums_as_a_sweep_(summing == Summing::kAsASweep) {}

  RowId row[kFewRows];
  Interval split, keys;  // the task's keys, and those of them that some row sees

  void start(int64_t task) {
    group_ = HeadGroup::sharing_keys(logits_, task / plan_.splits);
    keys = {};
    for (int r = 0; r < plan_.rows; ++r) {
      row[r] = group_.row(r);
      keys = keys.hull(seen_[r] = visible_keys(logits_, row[r]));
      load_row(logits_.q, row[r].in(logits_.q), logits_.head_size, queries_ + r * width_, logits_.scale);
    }
    const int64_t first = task % plan_.splits * plan_.split_keys;
    split = {first, min(first + plan_.split_keys, logits_.keys)};
    keys = keys & split;
  }

  // Calls visit(tile, logits), with logits [row][kTileKeys] filled with -inf up to a whole vector.
  template <class Visit>
  void run(Visit visit) {
    for (int64_t first = keys.first; first < keys.last; first += kTileKeys) {
      const KeyTile tile(logits_, group_, keys & Interval{first, first + kTileKeys});
      if (tile.keys.empty()) continue;
      const int64_t count = tile.keys.size();
      key_reader_.stream(tile, [&](auto k) {
        if (sums_as_a_sweep_) {
          transpose_keys(k, width_, count, transposed_);
          return multiply(Scalars{queries_, width_, 1}, Rows{transposed_, kTileKeys}, plan_.rows, logits_.head_size,
                          ceil_div(count, kLanes), Assign{tile_, kTileKeys});
        }
        for (int r = 0; r < plan_.rows; r += kRowsAtOnce) {
          const int64_t left = plan_.rows - r;
          auto* const products = left == 1   ? dot_products<1, decltype(k)>
                                 : left == 2 ? dot_products<2, decltype(k)>
                                 : left == 3 ? dot_products<3, decltype(k)>
                                             : dot_products<kRowsAtOnce, decltype(k)>;
          products(queries_ + r * width_, k, width_, count, tile_ + r * kTileKeys);
        }
      });
      const bool is_plain = !(logits_.softcap || logits_.bias || logits_.edits || logits_.allowed || tile.has_padding);
      for (int r = 0; r < plan_.rows; ++r) {
        if (is_plain && count % kLanes == 0 && (seen_[r] & tile.keys).size() == count) continue;
        float* const logits = tile_ + r * kTileKeys;
        for (int64_t j = 0; j < count; j += kLanes)
          store(logits + j, to_logits(load(logits + j), r, tile, tile.keys.first + j, count - j));
      }
      visit(tile, tile_);
    }
  }

 private:
  HFA_INLINE Vec to_logits(Vec logit, int r, const KeyTile& tile, int64_t first, int64_t count) const {
    auto columns = [&](const Operand& from, RowId of) {
      return load_columns(from.dtype, of.in(from, first), from.stride[3], count);
    };
    if (logits_.softcap) logit = vtanh(logit * float(1 / logits_.softcap)) * float(logits_.softcap);
    if (logits_.bias) logit = add_bias(logit, columns(logits_.bias, row[r]), logits_.bias.dtype);
    for (int64_t e = 0; e < logits_.edits; ++e)
      if (row[r].at<uint8_t>(logits_.edit_rows, e)) logit += columns(logits_.edit_bias, {group_.batch, 0, e});
    if (logits_.allowed) logit = hide_unless(columns(logits_.allowed, row[r]) != 0.f, logit);
    if (tile.has_padding) logit = hide_unless(columns(logits_.key_valid, {group_.batch, 0, 0}) != 0.f, logit);
    const Interval seen = seen_[r] & tile.keys;
    const IntVec key = lane_index() + int32_t(first);
    return hide_unless(key < int32_t(seen.last), hide_unless(key >= int32_t(seen.first), logit));
  }

  const Logits& logits_;
  const SplitPlan& plan_;
  const int64_t width_;
  KeyReader key_reader_;
  float* const queries_;
  float* const tile_;
  float* const transposed_;
  const bool sums_as_a_sweep_;
  HeadGroup group_{};
  Interval seen_[kFewRows];
};

// What each task leaves for each of its rows. A row's peak is the same in every lane; its sums are spread over them.
struct Partials {
  int64_t width;
  RunningSoftmax* softmax;
  float* sums;  // [task][row][width]
};

class DecodeWorker {
 public:
  DecodeWorker(Scratch& scratch, const ForwardArgs& args, const SplitPlan& plan, const Partials& partials)
      : args_(args), plan_(plan), partials_(partials), few_(scratch, args.logits, plan, Summing::kFastest),
        value_reader_(scratch, args.v, args.value_size), checksum_(scratch, args.logits, args.checked_keys > 0) {}

  void operator()(int64_t task) {
    const int64_t rows = plan_.rows, width = partials_.width;
    RunningSoftmax* const softmax = partials_.softmax + task * rows;
    float* const sums = partials_.sums + task * rows * width;
    for (int r = 0; r < rows; ++r) softmax[r] = {};
    memset(sums, 0, rows * width * sizeof(float));
    few_.start(task);
    const HeadGroup group = HeadGroup::sharing_keys(args_.logits, task / plan_.splits);
    uint64_t earlier = 0, latest = 0;
    int64_t checked = few_.split.first;
    auto check_up_to = [&](int64_t last) {
      if ((last = min(last, args_.checked_keys)) <= checked) return;
      const int64_t middle = max(checked, min(last, args_.earlier_keys));
      earlier += checksum_.of(group.batch, group.kv_head, checked, middle);
      if (middle < last) latest += checksum_.of(group.batch, group.kv_head, middle, last);
      checked = last;
    };
    auto absorb = [&](const KeyTile& tile, float* tile_logits) {
      check_up_to(tile.keys.last);
      const int64_t vectors = ceil_div(tile.keys.size(), kLanes);
      for (int r = 0; r < rows; ++r) {
        float* const logits = tile_logits + r * kTileKeys;
        const Vec peaks = largest(logits, vectors, kLanes);
        if (any_greater(peaks, softmax[r].peak)) {
          const Vec shrink = softmax[r].raise_peak(fold_lanes(peaks, [](Vec a, Vec b) { return vmax(a, b); }));
          for (float* sum = sums + r * width; sum < sums + (r + 1) * width; sum += kLanes) store(sum, load(sum) * shrink);
        }
        if (args_.moments)
          softmax[r].absorb<true>(logits, vectors, kLanes);
        else
          softmax[r].absorb<false>(logits, vectors, kLanes);
        if (args_.dropout.seeds) drop(few_.row[r], tile.keys, logits);
      }
      if (args_.v)
        value_reader_.stream(tile, [&](auto v) {
          multiply(by_rows({tile_logits, kTileKeys}), v, rows, tile.keys.size(), width / kLanes,
                   Accumulate{sums, width});
        });
    };
    few_.run(absorb);
    if (!args_.checked_keys) return;
    check_up_to(few_.split.last);
    __atomic_fetch_add(&args_.checksums.at<uint64_t>(0, 0, 0, 0), earlier, __ATOMIC_RELAXED);
    __atomic_fetch_add(&args_.checksums.at<uint64_t>(0, 0, 0, 1), latest, __ATOMIC_RELAXED);
  }

 private:
  void drop(RowId row, Interval keys, float* weights) const {
    RowDropout dropout(args_.dropout);
    dropout.set_every_lane(args_.dropout, row);
    for (int64_t j = 0; j < keys.size(); j += kLanes)
      store(weights + j, load(weights + j) * dropout.factor(lane_index() + int32_t(keys.first + j)));
  }

  const ForwardArgs& args_;
  const SplitPlan& plan_;
  const Partials& partials_;
  FewRows few_;
  KeyReader value_reader_;
  const KeyChecksum checksum_;
};

// Merges one row's splits, in order, and writes the row.
inline void merge_splits(const ForwardArgs& args, const SplitPlan& plan, const Partials& partials, int64_t group, int r) {
  const int64_t first = group * plan.splits * plan.rows + r;
  RunningSoftmax& whole = partials.softmax[first];
  float* const total = partials.sums + first * partials.width;
  for (int64_t slot = first + plan.rows; slot < first + plan.splits * plan.rows; slot += plan.rows) {
    RunningSoftmax& part = partials.softmax[slot];
    const Vec keep = whole.raise_peak(part.peak), add = part.raise_peak(whole.peak);
    whole.sum += part.sum, whole.first_moment += part.first_moment, whole.second_moment += part.second_moment;
    for (int64_t d = 0; d < partials.width; d += kLanes)
      store(total + d, load(total + d) * keep + load(partials.sums + slot * partials.width + d) * add);
  }
  const RowId row = HeadGroup::sharing_keys(args.logits, group).row(r);
  const float factor = finish_row(args, row, whole.peak[0], sum_lanes(whole.sum), sum_lanes(whole.first_moment),
                                  sum_lanes(whole.second_moment));
  for (int64_t d = 0; d < args.value_size; d += kLanes) {
    const Vec output = load(total + d) * factor;
    if (args.out.dtype == kBFloat16)
      store_columns(&row.at<uint16_t>(args.out, d), output, args.value_size - d);
    else
      store_columns(&row.at(args.out, d), output, args.value_size - d);
  }
}

inline Status decode(Job& job, const ForwardArgs& args) {
  const SplitPlan plan(job, args.logits);
  const int64_t slots = plan.tasks() * plan.rows, width = round_up(args.value_size, kLanes);
  Scratch shared;
  const Partials partials{width, shared.take<RunningSoftmax>(slots), shared.take(slots * width)};
  if (shared.failed()) return kOutOfMemory;
  Status status;
  // The partial sums live only in this call, so it cannot pause. It lasts as long as one read of the cache.
  while ((status = run_tasks<DecodeWorker>(job, plan.threads, plan.tasks(), args, plan, partials)) == kPaused) {
  }
  if (status != kDone) return status;
  for (int64_t group = 0; group < plan.groups; ++group)
    for (int r = 0; r < plan.rows; ++r) merge_splits(args, plan, partials, group, r);
  return kDone;
}

class FewRowsBlockWorker {
 public:
  FewRowsBlockWorker(Scratch& scratch, const BlockArgs& args, const SplitPlan& plan)
      : args_(args), plan_(plan),
        few_(scratch, args.logits, plan, args.rows_of_pass > kFewRows ? Summing::kAsASweep : Summing::kFastest) {}

  void operator()(int64_t task) {
    few_.start(task);
    RowNormalizer normalizers[kFewRows] = {};
    if (args_.normalizer.lse)
      for (int r = 0; r < plan_.rows; ++r)
        for (int lane = 0; lane < kLanes; ++lane) normalizers[r].set_lane(lane, args_.normalizer, few_.row[r]);
    int64_t written = few_.split.first;
    auto hide_up_to = [&](int64_t key) {
      for (int r = 0; r < plan_.rows; ++r) write_hidden(args_, few_.row[r], {written, key});
    };
    few_.run([&](const KeyTile& tile, float* logits) {
      hide_up_to(tile.keys.first);
      written = tile.keys.last;
      for (int r = 0; r < plan_.rows; ++r)
        for (int64_t j = 0; j < tile.keys.size(); j += kLanes) {
          const Vec logit = load(logits + r * kTileKeys + j);
          store_columns(&few_.row[r].at(args_.out, tile.keys.first + j),
                        args_.normalizer.lse ? normalizers[r].probability(logit) : logit, tile.keys.size() - j);
        }
    });
    hide_up_to(few_.split.last);
  }

 private:
  const BlockArgs& args_;
  const SplitPlan& plan_;
  FewRows few_;
};
