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

// A sweep's rows of q or grad_out as the right factor of a product over rows, in fp32 or in bf16 pairs.
class RowFactor {
 public:
  RowFactor(Scratch& scratch, const SweepPlan& plan, const Operand& source, int64_t width, bool in_pairs)
      : source_(source), width_(width), stride_(round_up(width, kLanes)), in_pairs_(in_pairs),
        rows_(scratch.take(plan.sweep_rows * stride_)),
        rounded_(in_pairs ? scratch.take((kTileKeys + kLanes) * kRowWords) : nullptr) {}

  // A row's partner is the one a vector further on, so that pairs of weights need no step across lanes.
  void read(const RowTile& rows) {
    float* const own = rows_of(rows);
    for (int r = 0; r < rows.rows; ++r) load_row(source_, rows.row[r].in(source_), width_, own + r * stride_);
    for (int pair = 0; in_pairs() && pair < depth_of(rows); ++pair)
      for (int64_t c = 0, first = pair + pair / kLanes * kLanes; c < stride_; c += kLanes) {
        auto columns = [&](int r) { return r < rows.rows ? load(own + r * stride_ + c) : Vec{}; };
        store(own + pair * stride_ + c, as_pair(columns(first), columns(first + kLanes)));
      }
  }

  // `weights` [count][kTileRows] times these rows.
  template <class Output>
  void weighted_by(float* weights, int64_t count, const RowTile& rows, Output output) {
    const Rows right{rows_of(rows), stride_};
    if (!in_pairs()) return multiply(by_rows({weights, kTileRows}), right, count, rows.rows, stride_ / kLanes, output);
    for (int v = 0; v < rows.vectors; v += 2) {
      const IntVec is_row = lane_index() < rows.rows_in(v), is_partner = lane_index() < rows.rows_in(v + 1);
      for (int64_t j = 0; j < count; ++j)
        store(rounded_ + j * kRowWords + v / 2 * kLanes,
              rounded_pair(is_row ? load(cell(weights, j, v)) : Vec{}, is_partner ? load(cell(weights, j, v + 1)) : Vec{}));
    }
    multiply_pairs({rounded_, kRowWords}, right, count, depth_of(rows), stride_ / kLanes, output);
  }

  bool in_pairs() const { return kHasPairs && in_pairs_; }

 private:
  static constexpr int kRowWords = kTileRows / 2;

  static int depth_of(const RowTile& rows) { return ceil_div(rows.vectors, 2) * kLanes; }
  float* rows_of(const RowTile& rows) const { return rows_ + rows.index * kTileRows * stride_; }

  const Operand source_;
  const int64_t width_, stride_;
  const bool in_pairs_;
  float* const rows_;     // for each tile [row or pair of rows][stride_]
  float* const rounded_;  // [key][pair of rows]
};

class BackwardWorker {
 public:
  BackwardWorker(Scratch& scratch, const BackwardArgs& args, const SweepPlan& plan, const Deadline& deadline)
      : args_(args), plan_(plan), deadline_(deadline), head_size_(args.logits.head_size), value_size_(args.value_size),
        queries_(scratch, plan, args.logits.q, head_size_, go_in_pairs(args.logits.q, args.logits.k)),
        grad_out_(scratch, plan, args.grad_out, value_size_, go_in_pairs(args.v, args.grad_out)),
        sweep_(scratch, args.logits, args.normalizer, plan, args.v, value_size_, grad_out_.in_pairs()),
        grad_out_transposed_(scratch.take(plan.tiles() * factor_size(value_size_))),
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
      if (++done * args_.parts + part >= plan_.sweeps) scale_key_gradients(group.batch, copy);
      if (deadline_.passed()) return;
    }
  }

 private:
  static constexpr int kTerms = 3;

  static float* slice(float* array, const RowTile& rows, int64_t width) { return array + rows.index * kTileRows * width; }

  float* grad_out_transposed(const RowTile& rows) const {
    return grad_out_transposed_ + rows.index * factor_size(value_size_);
  }

  void prepare(const RowTile& rows) {
    Vec* const delta = delta_ + rows.index * kTileVectors;
    for (int v = 0; v < rows.vectors; ++v) delta[v] = Vec{};
    for (int r = 0; r < rows.rows; ++r) delta[r / kLanes][r % kLanes] = rows.row[r].at(args_.delta);
    queries_.read(rows);
    grad_out_.read(rows);
    rows.read_as_factor(args_.grad_out, value_size_, grad_out_.in_pairs(), 1.f, grad_out_transposed(rows));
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
      tile.v.times(tile.keys, grad_out_transposed(rows), rows.vectors, Assign{grad_logits_, kTileRows});
      through_softmax(tile);
      grad_out_.weighted_by(tile.logits, count, rows, own(args_.grad_v));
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
    queries_.weighted_by(grad_logits_, count, rows, own(args_.grad_k));
    if (tile.k.in_pairs())
      for (int v = 0; v < rows.vectors; ++v) round_to_pairs(cell(grad_logits_, 0, v), count);
    tile.k.transposed_times(tile.keys, grad_logits_, rows.vectors,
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

  // Once, at the end, since scaled queries would no longer be bf16 numbers.
  void scale_key_gradients(int64_t batch, int64_t copy) const {
    const float scale = args_.logits.scale;
    for (int64_t key = 0; key < args_.logits.keys; ++key) {
      float* const grad = &args_.grad_k.at<float>(batch, copy, key);
      for (int64_t c = 0; c < head_size_; c += kLanes) store(grad + c, load(grad + c) * scale);
    }
  }

  const BackwardArgs& args_;
  const SweepPlan& plan_;
  const Deadline& deadline_;
  const int64_t head_size_, value_size_;
  RowFactor queries_, grad_out_;
  ProbabilitySweep sweep_;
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
