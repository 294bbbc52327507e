// Reading a map after the forward pass: blocks, top-k, spans and columns.
#pragma once

#include "sweep.h"

// A sweep that knows its rows' normalizers.
class ProbabilitySweep : public Sweep {
 public:
  ProbabilitySweep(Scratch& scratch, const Logits& logits, const Normalizer& normalizer, const SweepPlan& plan,
                   const Operand& v = {}, int64_t value_size = 0, bool values_in_pairs = false)
      : Sweep(scratch, logits, plan, v, value_size, values_in_pairs), source_(normalizer),
        normalizers_(scratch.take<RowNormalizer>(plan.tiles() * kTileVectors)) {}

  // As Sweep::run, but each tile holds probabilities (or still logits, if there is no normalizer). `logarithms`, if
  // given, receives those of the probabilities.
  template <class Visit>
  void run(Visit visit, float* softcap_slope = nullptr, float* logarithms = nullptr) {
    if (!source_.lse) return Sweep::run(visit, softcap_slope);
    for (const RowTile& rows : *this) rows.read_normalizers(source_, normalizers_ + rows.index * kTileVectors);
    auto normalize_and_visit = [&](const LogitTile& tile) {
      for (int v = 0; v < tile.rows.vectors; ++v) {
        const RowNormalizer normalizer = normalizers_[tile.rows.index * kTileVectors + v];
        float* logit = cell(tile.logits, 0, v);
        for (int64_t j = 0; logarithms && j < tile.keys.size(); ++j)
          store(cell(logarithms, j, v), normalizer.log_probability(load(cell(logit, j, 0))));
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

// A maximum is taken of the logits, and so needs one exponential for a whole span.
class SpanWorker {
 public:
  SpanWorker(Scratch& scratch, const SpanArgs& args, const SweepPlan& plan)
      : args_(args), sweep_(scratch, args.logits, args.normalizer, plan),
        totals_(scratch.take(plan.sweep_rows * args.count)) {}

  void operator()(int64_t task) {
    const bool take_max = args_.take_max;
    sweep_.start(task);
    for (const RowTile& rows : sweep_)
      for (int64_t i = 0; i < args_.count * kTileRows; i += kLanes) store(totals(rows) + i, splat(take_max ? -kInfinity : 0.f));
    if (take_max)
      sweep_.Sweep::run([this](const LogitTile& tile) { absorb<true>(tile); });
    else
      sweep_.run([this](const LogitTile& tile) { absorb<false>(tile); });
    for (const RowTile& rows : sweep_) {
      RowNormalizer normalizers[kTileVectors];
      rows.read_normalizers(args_.normalizer, normalizers);
      rows.write_transposed(args_.out, 0, args_.count, [&](int64_t s, int v) {
        const Vec total = load(cell(totals(rows), s, v));
        return take_max ? normalizers[v].probability(total) : total;
      });
    }
  }

 private:
  template <bool TakeMax>
  void absorb(const LogitTile& tile) const {
    for (int64_t s = 0; s < args_.count; ++s) {
      const Interval keys = tile.keys & Interval{args_.spans.at<int32_t>(0, 0, s, 0), args_.spans.at<int32_t>(0, 0, s, 1)};
      if (keys.empty()) continue;
      for (int v = 0; v < tile.rows.vectors; ++v) {
        const float* const first = cell(tile.logits, keys.first - tile.keys.first, v);
        float* const total = cell(totals(tile.rows), s, v);
        if constexpr (TakeMax) {
          // A NaN logit needs no care here: it has made the row's normalizer NaN.
          store(total, vmax(largest(first, keys.size(), kTileRows), load(total)));
        } else {
          Vec part{};
          for (int64_t j = 0; j < keys.size(); ++j) part += load(first + j * kTileRows);
          store(total, load(total) + part);
        }
      }
    }
  }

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

// As for spans, a maximum is taken of logarithms.
class ColumnWorker {
 public:
  ColumnWorker(Scratch& scratch, const ColumnArgs& args, const ColumnPlan& plan)
      : args_(args), plan_(plan), sweep_(scratch, args.logits, plan.rows),
        normalizers_(scratch.take<RowNormalizer>(plan.rows.tiles() * kTileVectors)),
        weights_(scratch.take<Vec>(plan.rows.tiles() * kTileVectors)), totals_(scratch.take<Vec>(plan.stripe_keys)) {}

  void operator()(int64_t task) {
    const HeadGroup head = HeadGroup::single(args_.logits, task / plan_.stripes);
    const int64_t first = task % plan_.stripes * plan_.stripe_keys;
    const Interval stripe{first, min(first + plan_.stripe_keys, args_.logits.keys)};
    for (int64_t j = 0; j < stripe.size(); ++j) totals_[j] = splat(args_.take_max ? -kInfinity : 0.f);
    for (int64_t sweep = 0; sweep < plan_.rows.sweeps; ++sweep) {
      sweep_.start(head, plan_.rows.rows_of(sweep), stripe);
      for (const RowTile& rows : sweep_)
        if (!rows.seen_by_any.empty()) read_rows(rows);
      sweep_.run([&](const LogitTile& tile) {
        Vec* const totals = totals_ + (tile.keys.first - first);
        if (tile.rows.vectors == kTileVectors) return absorb<kTileVectors>(tile, 0, totals);
        for (int v = 0; v < tile.rows.vectors; ++v) absorb<1>(tile, v, totals);
      });
    }
    for (int64_t j = 0; j < stripe.size(); ++j)
      args_.out.at<float>(head.batch, head.first_head, 0, first + j) =
          args_.take_max ? vexp(fold_lanes(totals_[j], [](Vec a, Vec b) { return max_keeping_nan(a, b); }))[0]
                         : sum_lanes(totals_[j]);
  }

 private:
  void read_rows(const RowTile& rows) {
    rows.read_normalizers(args_.normalizer, normalizers_ + rows.index * kTileVectors);
    Vec* const weights = weights_ + rows.index * kTileVectors;
    for (int v = 0; v < kTileVectors; ++v) weights[v] = splat(1.f);
    for (int r = 0; args_.weights && r < rows.rows; ++r) weights[r / kLanes][r % kLanes] = rows.row[r].at(args_.weights);
  }

  // Takes `N` vectors of rows side by side, so that no probability is ever stored.
  template <int N>
  void absorb(const LogitTile& tile, int first_vector, Vec* totals) const {
    RowNormalizer normalizers[N];
    Vec weights[N];
    for (int v = 0; v < N; ++v) {
      const int slot = tile.rows.index * kTileVectors + first_vector + v;
      normalizers[v] = normalizers_[slot], weights[v] = weights_[slot];
    }
    const bool take_max = args_.take_max;
    const float* logits = cell(tile.logits, 0, first_vector);
    for (int64_t j = 0, count = tile.keys.size(); j < count; ++j, logits += kTileRows) {
      Vec values[N], total = totals[j];
      HFA_UNROLL
      for (int v = 0; v < N; ++v) values[v] = normalizers[v].log_probability(load(logits + v * kLanes));
      if (!take_max) exponentiate(values);
      HFA_UNROLL
      for (int v = 0; v < N; ++v) total = take_max ? max_keeping_nan(total, values[v]) : total + weights[v] * values[v];
      totals[j] = total;
    }
  }

  const ColumnArgs& args_;
  const ColumnPlan& plan_;
  Sweep sweep_;
  RowNormalizer* const normalizers_;
  Vec* const weights_;
  Vec* const totals_;  // one for each key of the stripe; the lanes are combined at the end
};
