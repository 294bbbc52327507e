// With p rebuilt from the normalizer and ds = p * (grad_out v^T - delta):
//   grad_v = p^T grad_out,   grad_k = scale ds^T q,   grad_q = scale ds k,   grad_bias = ds.
// An edit's bias gets the sum of ds over the rows that it marks. For a statistic of each row, such as its entropy, a
// quadratic in ln p takes the place of grad_out v^T, and three products are left of the five.
//
// A task takes every `parts`-th sweep of one KV head, and adds to its own copy of grad_k and grad_v. The caller sums
// the copies, so the order of every sum is fixed.
#pragma once

#include "readouts.h"

// A backward sweep holds five arrays for each row where a forward one holds two.
constexpr int kBackwardSweepRows = 256;

class BackwardWorker {
 public:
  BackwardWorker(Scratch& scratch, const BackwardArgs& args, const SweepPlan& plan, const Deadline& deadline)
      : args_(args), plan_(plan), deadline_(deadline), head_size_(args.logits.head_size), value_size_(args.value_size),
        head_width_(round_up(head_size_, kLanes)), value_width_(round_up(value_size_, kLanes)),
        // Any values, even of no width, have the sweep give k as floats.
        sweep_(scratch, args.logits, args.normalizer, plan, args.v ? args.v : args.logits.k, args.value_size),
        queries_(scratch.take(plan.sweep_rows * head_width_)), grad_out_(scratch.take(plan.sweep_rows * value_width_)),
        grad_out_transposed_(scratch.take(plan.sweep_rows * value_size_)),
        grad_q_transposed_(scratch.take(plan.sweep_rows * head_size_)),
        grad_logits_(scratch.take(kTileKeys * kTileRows)),
        softcap_slope_(args.logits.softcap ? scratch.take(kTileKeys * kTileRows) : nullptr),
        delta_(scratch.take<Vec>(plan.tiles() * kTileVectors)),
        statistic_(args.statistic ? scratch.take(plan.sweep_rows * kTerms) : nullptr),
        dropout_(scratch.take<RowDropout>(plan.tiles() * kTileVectors)) {}

  void operator()(int64_t task) {
    const HeadGroup group = HeadGroup::sharing_keys(args_.logits, task / args_.parts);
    const int64_t part = task % args_.parts, copy = group.kv_head * args_.parts + part;
    int64_t& done = args_.progress.at<int64_t>(group.batch, group.kv_head, part);
    while (done * args_.parts + part < plan_.sweeps) {
      sweep_.start(group, plan_.rows_of(done * args_.parts + part), {0, args_.logits.keys});
      for (const RowTile& rows : sweep_) prepare(rows);
      sweep_.run([&](const LogitTile& tile) { absorb(tile, group.batch, copy); }, softcap_slope_,
                 statistic_ ? grad_logits_ : nullptr);
      for (const RowTile& rows : sweep_) finish(rows);
      ++done;
      if (deadline_.passed()) return;
    }
  }

 private:
  static constexpr int kTerms = 3;

  static float* slice(float* array, const RowTile& rows, int64_t width) { return array + rows.index * kTileRows * width; }

  void prepare(const RowTile& rows) {
    const Logits& logits = args_.logits;
    Vec* const delta = delta_ + rows.index * kTileVectors;
    for (int v = 0; v < rows.vectors; ++v) delta[v] = Vec{};
    for (int r = 0; r < rows.rows; ++r) {
      const RowId row = rows.row[r];
      delta[r / kLanes][r % kLanes] = row.at(args_.delta);
      load_row(logits.q, row.in(logits.q), head_size_, slice(queries_, rows, head_width_) + r * head_width_, logits.scale);
      load_row(args_.grad_out, row.in(args_.grad_out), value_size_, slice(grad_out_, rows, value_width_) + r * value_width_);
    }
    float* const transposed = slice(grad_out_transposed_, rows, value_size_);
    rows.read_transposed(args_.grad_out, 0, value_size_,
                         [=](int64_t d, int v, Vec values) { store(cell(transposed, d, v), values); });
    if (float* const terms = statistic_ ? slice(statistic_, rows, kTerms) : nullptr)
      rows.read_transposed(args_.statistic, 0, kTerms, [=](int64_t i, int v, Vec values) { store(cell(terms, i, v), values); });
    memset(slice(grad_q_transposed_, rows, head_size_), 0, kTileRows * head_size_ * sizeof(float));
    if (args_.dropout.seeds) rows.read_dropout(args_.dropout, dropout_ + rows.index * kTileVectors);
  }

  void absorb(const LogitTile& tile, int64_t batch, int64_t copy) {
    const RowTile& rows = tile.rows;
    const int64_t count = tile.keys.size();
    auto own = [&](const Operand& grad) {
      return Accumulate{&grad.at<float>(batch, copy, tile.keys.first), grad.stride[2] / 4};
    };
    if (statistic_) {
      through_statistic(tile);
    } else {
      multiply(by_rows(tile.v), Rows{slice(grad_out_transposed_, rows, value_size_), kTileRows}, count, value_size_,
               rows.vectors, Assign{grad_logits_, kTileRows}, tile.values_ahead);
      through_softmax(tile);
      multiply(by_rows({tile.logits, kTileRows}), Rows{slice(grad_out_, rows, value_width_), value_width_}, count,
               rows.rows, value_width_ / kLanes, own(args_.grad_v));
    }
    if (args_.grad_bias)
      rows.write_transposed(args_.grad_bias, tile.keys.first, count,
                            [this](int64_t j, int v) { return load(cell(grad_logits_, j, v)); });
    for (int64_t e = 0; args_.grad_edits && e < args_.logits.edits; ++e)
      if (rows.edited[e].any) sum_rows(tile, rows.edited[e], &args_.grad_edits.at<float>(batch, copy, e, tile.keys.first));
    if (softcap_slope_)
      for (int64_t j = 0; j < count; ++j)
        for (int v = 0; v < rows.vectors; ++v)
          store(cell(grad_logits_, j, v), load(cell(grad_logits_, j, v)) * load(cell(softcap_slope_, j, v)));
    multiply(by_rows({grad_logits_, kTileRows}), Rows{slice(queries_, rows, head_width_), head_width_}, count, rows.rows,
             head_width_ / kLanes, own(args_.grad_k));
    multiply(by_columns(tile.k), Rows{grad_logits_, kTileRows}, head_size_, count, rows.vectors,
             Accumulate{slice(grad_q_transposed_, rows, head_size_), kTileRows});
  }

  void sum_rows(const LogitTile& tile, const EditedRows& edited, float* totals) const {
    for (int64_t first = 0; first < tile.keys.size(); first += kLanes) {
      const int64_t count = min(kLanes, tile.keys.size() - first);
      Vec columns[kLanes] = {};
      for (int64_t j = 0; j < count; ++j)
        for (int v = 0; v < tile.rows.vectors; ++v)
          columns[j] += edited.lanes[v] ? load(cell(grad_logits_, first + j, v)) : Vec{};
      const Vec sums = sum_each(columns);
      for (int64_t j = 0; j < count; ++j) totals[first + j] += sums[j];
    }
  }

  // Turns the logarithms of the probabilities into the gradient of the logits.
  void through_statistic(const LogitTile& tile) {
    float* const terms = slice(statistic_, tile.rows, kTerms);
    for (int v = 0; v < tile.rows.vectors; ++v) {
      const Vec shift = load(cell(terms, 0, v)), linear = load(cell(terms, 1, v)), square = load(cell(terms, 2, v));
      const Vec delta = delta_[tile.rows.index * kTileVectors + v];
      float *p = cell(tile.logits, 0, v), *grad = cell(grad_logits_, 0, v);
      for (int64_t j = tile.keys.size(); j > 0; --j, p += kTileRows, grad += kTileRows) {
        const Vec t = RunningSoftmax::finite(load(grad)) + shift;
        store(grad, load(p) * (t * (linear + square * t) - delta));
      }
    }
  }

  // Turns the gradient of the probabilities into that of the logits, and applies dropout to the probabilities.
  void through_softmax(const LogitTile& tile) {
    const int64_t count = tile.keys.size();
    for (int v = 0; v < tile.rows.vectors; ++v) {
      const int slot = tile.rows.index * kTileVectors + v;
      const Vec delta = delta_[slot];
      float *p = cell(tile.logits, 0, v), *grad = cell(grad_logits_, 0, v);
      if (!args_.dropout.seeds) {
        for (int64_t j = 0; j < count; ++j, p += kTileRows, grad += kTileRows) store(grad, load(p) * (load(grad) - delta));
        continue;
      }
      for (int64_t j = 0; j < count; ++j, p += kTileRows, grad += kTileRows) {
        const Vec factor = dropout_[slot].factor(IntVec{} + int32_t(tile.keys.first + j));
        store(grad, load(p) * (load(grad) * factor - delta));
        store(p, load(p) * factor);
      }
    }
  }

  void finish(const RowTile& rows) {
    float* const grad = slice(grad_q_transposed_, rows, head_size_);
    const float scale = args_.logits.scale;
    rows.write_transposed(args_.grad_q, 0, head_size_, [=](int64_t d, int v) { return load(cell(grad, d, v)) * scale; });
  }

  const BackwardArgs& args_;
  const SweepPlan& plan_;
  const Deadline& deadline_;
  const int64_t head_size_, value_size_, head_width_, value_width_;
  ProbabilitySweep sweep_;
  float *const queries_, *const grad_out_;                        // [row][width]
  float *const grad_out_transposed_, *const grad_q_transposed_;  // for each tile [size][kTileRows]
  float *const grad_logits_, *const softcap_slope_;              // [key][kTileRows]
  Vec* const delta_;
  float* const statistic_;  // for each tile [kTerms][kTileRows]
  RowDropout* const dropout_;
};

inline Status backward(Job& job, const BackwardArgs& args) {
  const Logits& logits = args.logits;
  const int64_t groups = logits.batch * logits.kv_heads;
  const SweepPlan plan(groups, logits.queries * logits.heads_per_kv_head(), args.parts > 1 ? 4 * groups * args.parts : 1,
                       kBackwardSweepRows);
  const Deadline deadline(job);
  const Status status =
      run_tasks<BackwardWorker>(job, useful_threads(job, logits), groups * args.parts, args, plan, deadline);
  if (status != kDone && status != kPaused) return status;
  // Tasks pause midway, so the next call starts from the first one that has sweeps left.
  for (job.next_task = 0; job.next_task < groups * args.parts; ++job.next_task) {
    const HeadGroup group = HeadGroup::sharing_keys(logits, job.next_task / args.parts);
    const int64_t part = job.next_task % args.parts;
    if (args.progress.at<int64_t>(group.batch, group.kv_head, part) * args.parts + part < plan.sweeps) return kPaused;
  }
  return kDone;
}
