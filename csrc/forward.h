// out = softmax(logits, sink) v for many rows, with each row's normalizer and, on request, its moments.
#pragma once

#include "row_totals.h"
#include "sweep.h"

class ForwardWorker {
 public:
  ForwardWorker(Scratch& scratch, const ForwardArgs& args, const SweepPlan& plan)
      : args_(args), sweep_(scratch, args.logits, plan, args.v, args.value_size, go_in_pairs(args.logits.q, args.v)),
        softmax_(scratch.take<RunningSoftmax>(plan.tiles() * kTileVectors)),
        dropout_(scratch.take<RowDropout>(plan.tiles() * kTileVectors)),
        sums_(scratch.take(plan.sweep_rows * args.value_size)) {}

  void operator()(int64_t task) {
    sweep_.start(task);
    for (const RowTile& rows : sweep_) {
      for (int v = 0; v < rows.vectors; ++v) softmax_[rows.index * kTileVectors + v] = {};
      memset(sums(rows), 0, kTileRows * args_.value_size * sizeof(float));
      if (args_.dropout.seeds) rows.read_dropout(args_.dropout, dropout_ + rows.index * kTileVectors);
    }
    sweep_.run([this](const LogitTile& tile) { absorb(tile); });
    for (const RowTile& rows : sweep_) finish(rows);
  }

 private:
  float* sums(const RowTile& rows) const { return sums_ + rows.index * kTileRows * args_.value_size; }

  void absorb(const LogitTile& tile) {
    const int64_t count = tile.keys.size();
    Vec shrink[kTileVectors];
    for (int v = 0; v < tile.rows.vectors; ++v) {
      const int slot = tile.rows.index * kTileVectors + v;
      float* const logits = cell(tile.logits, 0, v);
      shrink[v] = softmax_[slot].raise_peak(largest(logits, count, kTileRows));
      args_.moments ? weigh<true>(tile, slot, logits) : weigh<false>(tile, slot, logits);
    }
    if (args_.v)
      tile.v.transposed_times(tile.keys, tile.logits, tile.rows.vectors,
                              RescaleAndAccumulate{sums(tile.rows), kTileRows, shrink});
  }

  // Turns a column of logits into the weights that meet v.
  template <bool WithMoments>
  HFA_INLINE void weigh(const LogitTile& tile, int slot, float* logits) {
    const int64_t count = tile.keys.size();
    RunningSoftmax& softmax = softmax_[slot];
    if (!args_.v) return softmax.absorb<WithMoments>(logits, count, kTileRows, [](int64_t, const auto&) {});
    if (tile.v.in_pairs() && !args_.dropout.seeds)
      return softmax.absorb<WithMoments>(logits, count, kTileRows,
                                         [=](int64_t j, const auto& e) { store_pairs(logits, j, e); });
    softmax.absorb<WithMoments>(logits, count, kTileRows);
    for (int64_t j = 0; args_.dropout.seeds && j < count; ++j) {
      const Vec factor = dropout_[slot].factor(IntVec{} + int32_t(tile.keys.first + j));
      store(cell(logits, j, 0), load(cell(logits, j, 0)) * factor);
    }
    if (tile.v.in_pairs()) round_to_pairs(logits, count);
  }

  void finish(const RowTile& rows) {
    Vec factors[kTileVectors] = {};
    for (int r = 0; r < rows.rows; ++r) {
      const RunningSoftmax& softmax = softmax_[rows.index * kTileVectors + r / kLanes];
      const int lane = r % kLanes;
      factors[r / kLanes][lane] = finish_row(args_, rows.row[r], softmax.peak[lane], softmax.sum[lane],
                                             softmax.first_moment[lane], softmax.second_moment[lane]);
    }
    float* const totals = sums(rows);
    auto output = [&](int64_t d, int v) { return load(cell(totals, d, v)) * factors[v]; };
    if (args_.out.dtype == kBFloat16)
      rows.write_transposed<uint16_t>(args_.out, 0, args_.value_size, output);
    else
      rows.write_transposed(args_.out, 0, args_.value_size, output);
  }

  const ForwardArgs& args_;
  Sweep sweep_;
  RunningSoftmax* const softmax_;
  RowDropout* const dropout_;
  float* const sums_;  // for each tile [value_size][kTileRows]
};
