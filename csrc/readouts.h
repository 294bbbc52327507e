// Reading a map after the forward pass: blocks, top-k, spans and columns.
#pragma once

#include "sweep.h"

// A sweep that knows its rows' normalizers.
class ProbabilitySweep : public Sweep {
 public:
  ProbabilitySweep(Scratch& scratch, const Logits& logits, const Normalizer& normalizer, const SweepPlan& plan,
                   const Operand& v = {}, int64_t value_size = 0)
      : Sweep(scratch, logits, plan, v, value_size), source_(normalizer),
        normalizers_(scratch.take<RowNormalizer>(plan.tiles() * kTileVectors)) {}

  // As Sweep::run, but each tile holds probabilities (or still logits, if there is no normalizer).
  template <class Visit>
  void run(Visit visit, float* softcap_slope = nullptr) {
    if (!source_.lse) return Sweep::run(visit, softcap_slope);
    for (const RowTile& rows : *this) rows.read_normalizers(source_, normalizers_ + rows.index * kTileVectors);
    auto normalize_and_visit = [&](const LogitTile& tile) {
      for (int v = 0; v < tile.rows.vectors; ++v) {
        const RowNormalizer normalizer = normalizers_[tile.rows.index * kTileVectors + v];
        float* logit = cell(tile.logits, 0, v);
        _Pragma("GCC unroll 4")
        for (int64_t j = tile.keys.size(); j > 0; --j, logit += kTileRows)
          store(logit, normalizer.probability(load(logit)));
      }
      visit(tile);
    };
    Sweep::run(normalize_and_visit, softcap_slope);
  }

 private:
  const Normalizer& source_;
  RowNormalizer* const normalizers_;
};

// Cells are independent, so where there are few rows the threads share the keys instead.
struct BlockPlan {
  SweepPlan rows;
  int64_t stripe_keys, stripes;

  BlockPlan(const Logits& logits, int64_t threads) : rows(SweepPlan::for_rows(logits, 1)) {
    stripe_keys = round_up(ceil_div(logits.keys, ceil_div(4 * threads, rows.tasks())), kTileKeys);
    stripes = ceil_div(logits.keys, stripe_keys);
  }
};

class BlockWorker {
 public:
  BlockWorker(Scratch& scratch, const BlockArgs& args, const BlockPlan& plan)
      : args_(args), plan_(plan), sweep_(scratch, args.logits, args.normalizer, plan.rows),
        written_(scratch.take<int64_t>(plan.rows.tiles())) {}

  void operator()(int64_t task) {
    const int64_t first = task % plan_.stripes * plan_.stripe_keys;
    const Interval stripe{first, min(first + plan_.stripe_keys, args_.logits.keys)};
    sweep_.start(task / plan_.stripes, stripe);
    for (const RowTile& rows : sweep_) written_[rows.index] = stripe.first;
    sweep_.run([this](const LogitTile& tile) {
      hide_up_to(tile.rows, tile.keys.first);
      tile.rows.write_transposed(args_.out, tile.keys.first, tile.keys.size(),
                                 [&](int64_t j, int v) { return load(cell(tile.logits, j, v)); });
      written_[tile.rows.index] = tile.keys.last;
    });
    for (const RowTile& rows : sweep_) hide_up_to(rows, stripe.last);
  }

 private:
  void hide_up_to(const RowTile& rows, int64_t key) const {
    const Interval skipped{written_[rows.index], key};
    for (int r = 0; r < rows.rows && !skipped.empty(); ++r) write_hidden(args_, rows.row[r], skipped);
  }

  const BlockArgs& args_;
  const BlockPlan& plan_;
  ProbabilitySweep sweep_;
  int64_t* const written_;  // for each tile of rows, the key up to which they are done
};

// Each lane keeps its row's best logits in order. Few keys beat the last of them, so the usual cost is one compare.
class TopKWorker {
 public:
  TopKWorker(Scratch& scratch, const TopKArgs& args, const SweepPlan& plan)
      : args_(args), sweep_(scratch, args.logits, plan),
        best_(scratch.take<Entry>(plan.tiles() * kTileVectors * args.count)) {}

  void operator()(int64_t task) {
    sweep_.start(task);
    for (const RowTile& rows : sweep_)
      for (int v = 0; v < rows.vectors; ++v)
        for (int64_t i = 0; i < args_.count; ++i) best(rows, v)[i] = {splat(-kInfinity), IntVec{} - 1};
    sweep_.run([this](const LogitTile& tile) {
      for (int v = 0; v < tile.rows.vectors; ++v) scan(tile, v);
    });
    for (const RowTile& rows : sweep_) {
      RowNormalizer normalizers[kTileVectors];
      rows.read_normalizers(args_.normalizer, normalizers);
      rows.write_transposed(args_.values, 0, args_.count,
                            [&](int64_t i, int v) { return normalizers[v].probability(best(rows, v)[i].logit); });
      for (int r = 0; r < rows.rows; ++r)
        write_keys(best(rows, r / kLanes), r % kLanes, &rows.row[r].at<int64_t>(args_.indices));
    }
  }

 private:
  struct Entry {
    Vec logit;
    IntVec key;
  };

  Entry* best(const RowTile& rows, int v) const { return best_ + (rows.index * kTileVectors + v) * args_.count; }

  // A row that sees too few keys is filled up with the first hidden ones, so that its keys are distinct.
  void write_keys(const Entry* entries, int lane, int64_t* keys) const {
    int64_t seen = 0;
    for (; seen < args_.count && entries[seen].key[lane] >= 0; ++seen) keys[seen] = entries[seen].key[lane];
    for (int64_t filled = seen, key = 0; filled < args_.count; ++key) {
      bool taken = false;
      for (int64_t i = 0; i < seen; ++i) taken |= keys[i] == key;
      if (!taken) keys[filled++] = key;
    }
  }

  void scan(const LogitTile& tile, int v) const {
    Entry* const entries = best(tile.rows, v);
    const int64_t count = args_.count;
    // Collecting the candidates first keeps an unpredictable branch out of the loop over keys.
    int32_t candidates[kTileKeys], found = 0;
    const Vec bar = entries[count - 1].logit;
    for (int32_t j = 0, keys = tile.keys.size(); j < keys; ++j) {
      candidates[found] = j;
      found += any_greater(load(cell(tile.logits, j, v)), bar);
    }
    for (int32_t c = 0; c < found; ++c) {
      const Vec incoming = load(cell(tile.logits, candidates[c], v));
      Entry carried{incoming, IntVec{} + int32_t(tile.keys.first + candidates[c])};
      for (int64_t i = 0; i < count; ++i) {
        const Entry held = entries[i];
        const IntVec moves = incoming > held.logit;
        entries[i] = {moves ? carried.logit : held.logit, moves ? carried.key : held.key};
        carried = {moves ? held.logit : carried.logit, moves ? held.key : carried.key};
      }
    }
  }

  const TopKArgs& args_;
  Sweep sweep_;
  Entry* const best_;
};

HFA_INLINE Vec combine(bool take_max, Vec a, Vec b) { return take_max ? max_keeping_nan(a, b) : a + b; }

class SpanWorker {
 public:
  SpanWorker(Scratch& scratch, const SpanArgs& args, const SweepPlan& plan)
      : args_(args), sweep_(scratch, args.logits, args.normalizer, plan),
        totals_(scratch.take(plan.sweep_rows * args.count)) {}

  void operator()(int64_t task) {
    sweep_.start(task);
    for (const RowTile& rows : sweep_) memset(totals(rows), 0, kTileRows * args_.count * sizeof(float));
    sweep_.run([this](const LogitTile& tile) {
      const bool take_max = args_.take_max;
      for (int64_t s = 0; s < args_.count; ++s) {
        const Interval keys = tile.keys & Interval{args_.spans.at<int32_t>(0, 0, s, 0), args_.spans.at<int32_t>(0, 0, s, 1)};
        if (keys.empty()) continue;
        for (int v = 0; v < tile.rows.vectors; ++v) {
          Vec part{};
          for (int64_t key = keys.first; key < keys.last; ++key)
            part = combine(take_max, part, load(cell(tile.logits, key - tile.keys.first, v)));
          float* const total = cell(totals(tile.rows), s, v);
          store(total, combine(take_max, load(total), part));
        }
      }
    });
    for (const RowTile& rows : sweep_)
      rows.write_transposed(args_.out, 0, args_.count, [&](int64_t s, int v) { return load(cell(totals(rows), s, v)); });
  }

 private:
  float* totals(const RowTile& rows) const { return totals_ + rows.index * kTileRows * args_.count; }

  const SpanArgs& args_;
  ProbabilitySweep sweep_;
  float* const totals_;  // for each tile [span][kTileRows]
};

// A task owns a stripe of one head's columns and goes down all rows, so no sum crosses threads.
struct ColumnPlan {
  SweepPlan rows;
  int64_t stripe_keys, stripes;

  ColumnPlan(const Logits& logits, int64_t threads) : rows(logits.batch * logits.heads, logits.queries, 1) {
    const int64_t wanted = ceil_div(4 * threads, rows.groups);
    stripe_keys = min(round_up(ceil_div(logits.keys, wanted), kTileKeys), 16 * kTileKeys);
    stripes = ceil_div(logits.keys, stripe_keys);
  }
};

class ColumnWorker {
 public:
  ColumnWorker(Scratch& scratch, const ColumnArgs& args, const ColumnPlan& plan)
      : args_(args), plan_(plan), sweep_(scratch, args.logits, args.normalizer, plan.rows),
        weights_(scratch.take<Vec>(plan.rows.tiles() * kTileVectors)), totals_(scratch.take<Vec>(plan.stripe_keys)) {}

  void operator()(int64_t task) {
    const HeadGroup head = HeadGroup::single(args_.logits, task / plan_.stripes);
    const int64_t first = task % plan_.stripes * plan_.stripe_keys;
    const Interval stripe{first, min(first + plan_.stripe_keys, args_.logits.keys)};
    for (int64_t j = 0; j < stripe.size(); ++j) totals_[j] = Vec{};
    for (int64_t sweep = 0; sweep < plan_.rows.sweeps; ++sweep) {
      sweep_.start(head, plan_.rows.rows_of(sweep), stripe);
      for (const RowTile& rows : sweep_) read_weights(rows);
      sweep_.run([&](const LogitTile& tile) { absorb(tile, totals_ + (tile.keys.first - first)); });
    }
    for (int64_t j = 0; j < stripe.size(); ++j)
      args_.out.at<float>(head.batch, head.first_head, 0, first + j) =
          fold_lanes(totals_[j], [this](Vec a, Vec b) { return combine(args_.take_max, a, b); })[0];
  }

 private:
  void read_weights(const RowTile& rows) {
    Vec* const weights = weights_ + rows.index * kTileVectors;
    for (int v = 0; v < kTileVectors; ++v) weights[v] = splat(1.f);
    if (args_.weights && !rows.seen_by_any.empty())
      for (int r = 0; r < rows.rows; ++r) weights[r / kLanes][r % kLanes] = rows.row[r].at(args_.weights);
  }

  void absorb(const LogitTile& tile, Vec* totals) const {
    const int64_t count = tile.keys.size();
    for (int v = 0; v < tile.rows.vectors; ++v) {
      const Vec weight = weights_[tile.rows.index * kTileVectors + v];
      float* const column = cell(tile.logits, 0, v);
      if (args_.take_max)
        for (int64_t j = 0; j < count; ++j) totals[j] = max_keeping_nan(totals[j], load(cell(column, j, 0)));
      else
        for (int64_t j = 0; j < count; ++j) totals[j] += weight * load(cell(column, j, 0));
    }
  }

  const ColumnArgs& args_;
  const ColumnPlan& plan_;
  ProbabilitySweep sweep_;
  Vec* const weights_;
  Vec* const totals_;  // one for each key of the stripe; the lanes are combined at the end
};
