// A block of the sum or the maximum over heads. Each head's tiles are folded into one patch that stays in the cache.
// The maximum is taken of logarithms, so it costs one exponential for all heads.
#pragma once

#include "readouts.h"

struct OverHeadsPlan {
  static constexpr int64_t kRows = 256, kKeys = 4 * kTileKeys;
  SweepPlan rows;
  int64_t stripes;

  explicit OverHeadsPlan(const Logits& logits)
      : rows(logits.batch, logits.queries, 1, kRows), stripes(ceil_div(logits.keys, kKeys)) {}
  int64_t tasks() const { return rows.tasks() * stripes; }
};

class OverHeadsWorker {
 public:
  OverHeadsWorker(Scratch& scratch, const BlockArgs& args, const OverHeadsPlan& plan)
      : args_(args), plan_(plan), takes_max_(args.over_heads == kMaxOfHeads), sweep_(scratch, args.logits, plan.rows),
        normalizers_(scratch.take<RowNormalizer>(plan.rows.tiles() * kTileVectors)),
        totals_(scratch.take(plan.rows.sweep_rows * OverHeadsPlan::kKeys)) {}

  void operator()(int64_t task) {
    const int64_t sweep = task / plan_.stripes, batch = sweep / plan_.rows.sweeps;
    const int64_t first = task % plan_.stripes * OverHeadsPlan::kKeys;
    const Interval stripe{first, min(first + OverHeadsPlan::kKeys, args_.logits.keys)};
    for (int64_t head = 0; head < args_.logits.heads; ++head) {
      const HeadGroup one = HeadGroup::single(args_.logits, batch * args_.logits.heads + head);
      sweep_.start(one, plan_.rows.rows_of(sweep % plan_.rows.sweeps), stripe);
      bool sees_any = false;
      for (const RowTile& rows : sweep_) {
        if (head == 0) clear(rows, stripe);
        if (rows.seen_by_any.empty()) continue;
        sees_any = true;
        rows.read_normalizers(args_.normalizer, normalizers_ + rows.index * kTileVectors);
      }
      if (!sees_any) break;  // all heads have the same intervals
      sweep_.run([&](const LogitTile& tile) { absorb(tile, totals(tile.rows, tile.keys.first - first)); });
    }
    for (const RowTile& rows : sweep_) finish(rows, stripe);
  }

 private:
  float* totals(const RowTile& rows, int64_t key) const {
    return totals_ + (rows.index * OverHeadsPlan::kKeys + key) * kTileRows;
  }

  void clear(const RowTile& rows, Interval stripe) const {
    // A tile in pairs may start one key early.
    for (int64_t key = max(rows.seen_by_any.first - 1, stripe.first); key < rows.seen_by_any.last; ++key)
      for (int v = 0; v < rows.vectors; ++v)
        store(cell(totals(rows, key - stripe.first), 0, v), splat(takes_max_ ? -kInfinity : 0.f));
  }

  void absorb(const LogitTile& tile, float* patch) const {
    const int64_t count = tile.keys.size();
    for (int v = 0; v < tile.rows.vectors; ++v) {
      const RowNormalizer normalizer = normalizers_[tile.rows.index * kTileVectors + v];
      float *const logits = cell(tile.logits, 0, v), *const totals = cell(patch, 0, v);
      if (takes_max_)
        for (int64_t i = 0; i < count * kTileRows; i += kTileRows)
          store(totals + i, max_keeping_nan(load(totals + i), normalizer.log_probability(load(logits + i))));
      else
        for (int64_t i = 0; i < count * kTileRows; i += kTileRows)
          store(totals + i, load(totals + i) + normalizer.probability(load(logits + i)));
    }
  }

  void finish(const RowTile& rows, Interval stripe) const {
    const Interval seen = rows.seen_by_any.empty() ? Interval{stripe.last, stripe.last} : rows.seen_by_any;
    for (int r = 0; r < rows.rows; ++r) {
      write_hidden(args_, rows.row[r], {stripe.first, seen.first});
      write_hidden(args_, rows.row[r], {seen.last, stripe.last});
    }
    float* const patch = totals(rows, seen.first - stripe.first);
    if (takes_max_)
      rows.write_transposed(args_.out, seen.first, seen.size(), [=](int64_t j, int v) { return vexp(load(cell(patch, j, v))); });
    else
      rows.write_transposed(args_.out, seen.first, seen.size(), [=](int64_t j, int v) { return load(cell(patch, j, v)); });
  }

  const BlockArgs& args_;
  const OverHeadsPlan& plan_;
  const bool takes_max_;
  Sweep sweep_;
  RowNormalizer* const normalizers_;
  float* const totals_;  // for each tile [kKeys][kTileRows]
};
