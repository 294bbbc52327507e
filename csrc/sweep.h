// Tiles of logits for many rows. A tile is stored transposed, [key][row], so that vector lanes run over rows and
// nothing that is done along a row needs a step across lanes.
//
// A sweep holds a few hundred rows, and takes them through the keys one tile at a time. Each tile of k and v
// therefore comes from memory, and is converted to fp32, once for all those rows.
#pragma once

#include "key_factor.h"

constexpr int kMaxSweepRows = 384;

// The rows of a tile that one edit changes.
struct EditedRows {
  IntVec lanes[kTileVectors];
  bool any;
};

struct RowTile {
  int index;  // within the sweep
  int rows, vectors;
  RowId row[kTileRows];
  IntVec start[kTileVectors], end[kTileVectors];
  Interval seen_by_any, seen_by_all;
  float* queries;  // [head_size or its pairs][kTileRows]
  EditedRows* edited;  // one for each edit

  int rows_in(int vector) const { return min(kLanes, rows - vector * kLanes); }

  // Calls visit(column, vector, values) for `count` columns of these rows of `from`.
  template <class Visit>
  HFA_INLINE void read_transposed(const Operand& from, int64_t first, int64_t count, Visit visit) const {
    const DType dtype = from.dtype;
    const int64_t stride = from.stride[3];
    auto columns = [=](const char* row, int64_t c) { return load_columns(dtype, row + c * stride, stride, count - c); };
    transpose_rows(from, first, count, columns, visit);
  }

  // Writes these rows of `from` as a product's right factor: [width or its pairs][kTileRows]. Pairs take only a scale
  // that is a power of two.
  void read_as_factor(const Operand& from, int64_t width, bool in_pairs, float scale, float* to) const {
    if (!in_pairs)
      return read_transposed(from, 0, width, [=](int64_t d, int v, Vec values) { store(cell(to, d, v), values * scale); });
    const int64_t stride = from.stride[3];
    auto pairs = [=](const char* row, int64_t w) { return load_pairs(row + 2 * w * stride, stride, width - 2 * w); };
    transpose_rows(from, 0, depth_in_pairs(width), pairs, [=](int64_t w, int v, Vec words) {
      store(cell(to, w, v), as_pair((Vec)((BitVec)words << 16) * scale, (Vec)((BitVec)words & 0xffff0000) * scale));
    });
  }

  template <class Load, class Visit>
  HFA_INLINE void transpose_rows(const Operand& from, int64_t first, int64_t count, Load columns, Visit visit) const {
    for (int v = 0; v < vectors; ++v) {
      const char* sources[kLanes];
      for (int r = 0; r < rows_in(v); ++r) sources[r] = row[v * kLanes + r].in(from, first);
      for (int64_t c = 0; c < count; c += kLanes) {
        Vec block[kLanes];
        for (int r = 0; r < kLanes; ++r) block[r] = r < rows_in(v) ? columns(sources[r], c) : Vec{};
        transpose(block);
        for (int i = 0; i < min(kLanes, count - c); ++i) visit(c + i, v, block[i]);
      }
    }
  }

  // The reverse of read_transposed: value(column, vector) goes to these rows of `to`.
  template <class Element = float, class Value>
  HFA_INLINE void write_transposed(const Operand& to, int64_t first, int64_t count, Value value) const {
    for (int v = 0; v < vectors; ++v) {
      Element* targets[kLanes];
      for (int r = 0; r < rows_in(v); ++r) targets[r] = &row[v * kLanes + r].template at<Element>(to, first);
      for (int64_t c = 0; c < count; c += kLanes) {
        Vec block[kLanes];
        if (rows_in(v) == kLanes && c + kLanes <= count) {  // with no conditions, the block stays in registers
          HFA_UNROLL
          for (int i = 0; i < kLanes; ++i) block[i] = value(c + i, v);
          transpose(block);
          HFA_UNROLL
          for (int r = 0; r < kLanes; ++r) store_columns(targets[r] + c, block[r], kLanes);
          continue;
        }
        for (int i = 0; i < kLanes; ++i) block[i] = c + i < count ? value(c + i, v) : Vec{};
        transpose(block);
        for (int r = 0; r < rows_in(v); ++r) store_columns(targets[r] + c, block[r], count - c);
      }
    }
  }

  // Lanes past the last row get probability 0.
  void read_normalizers(const Normalizer& from, RowNormalizer* to) const {
    for (int v = 0; v < vectors; ++v) to[v] = {splat(kInfinity), Vec{}};
    for (int r = 0; r < rows; ++r) to[r / kLanes].set_lane(r % kLanes, from, row[r]);
  }

  void read_dropout(const Dropout& from, RowDropout* to) const {
    for (int v = 0; v < vectors; ++v) to[v] = RowDropout(from);
    for (int r = 0; r < rows; ++r) to[r / kLanes].set_lane(r % kLanes, from, row[r]);
  }
};

// The floats that read_as_factor may write.
constexpr int64_t factor_size(int64_t width) { return max(width, depth_in_pairs(width)) * kTileRows; }

// How the rows of each head group are cut into sweeps.
struct SweepPlan {
  int64_t groups, rows, sweep_rows, sweeps;

  // Sweeps shrink until there are `wanted` of them, for threads to share.
  SweepPlan(int64_t head_groups, int64_t rows_per_group, int64_t wanted, int64_t most_rows = kMaxSweepRows)
      : groups(head_groups), rows(rows_per_group) {
    const int64_t per_group = max(ceil_div(rows, most_rows), ceil_div(wanted, groups));
    sweep_rows = round_up(ceil_div(rows, per_group), kTileRows);
    sweeps = ceil_div(rows, sweep_rows);
  }
  static SweepPlan for_rows(const Logits& logits, int64_t threads) {
    // Matrix units are so quick that packing the keys would show, so more rows share that.
    const int64_t most_rows = kHasAmx && go_in_pairs(logits.q, logits.k) ? 2 * kMaxSweepRows : kMaxSweepRows;
    return {logits.batch * logits.kv_heads, logits.queries * logits.heads_per_kv_head(), threads > 1 ? 4 * threads : 1,
            most_rows};
  }

  int64_t tasks() const { return groups * sweeps; }
  int64_t tiles() const { return sweep_rows / kTileRows; }
  // Last rows first: under a causal mask they cost most, and the cheap ones then fill the gaps.
  Interval rows_of(int64_t sweep) const {
    const int64_t first = (sweeps - 1 - sweep) * sweep_rows;
    return {first, min(rows, first + sweep_rows)};
  }
};

// What a visitor gets.
struct LogitTile {
  const RowTile& rows;
  Interval keys;
  float* logits;  // the visitor may overwrite them
  KeyFactor &k, &v;
};

class Sweep {
 public:
  Sweep(Scratch& scratch, const Logits& logits, const SweepPlan& plan, const Operand& v = {}, int64_t value_size = 0,
        bool values_in_pairs = false)
      : logits_(logits), plan_(plan), value_size_(value_size),
        k_(scratch, logits.k, logits.head_size, go_in_pairs(logits.q, logits.k)),
        v_(scratch, v, value_size, values_in_pairs),
        units_(k_.in_pairs() || v_.in_pairs()), query_scale_(scales_queries() ? logits.scale : 1),
        product_scale_(scales_queries() ? 1 : logits.scale), tiles_(scratch.take<RowTile>(plan.tiles())),
        queries_(scratch.take(plan.tiles() * factor_size(logits.head_size))), tile_(scratch.take(kTileKeys * kTileRows)),
        edited_(scratch.take<EditedRows>(plan.tiles() * logits.edits)) {}

  RowTile* begin() const { return tiles_; }
  RowTile* end() const { return tiles_ + tile_count_; }

  void start(int64_t task) { start(task, {0, logits_.keys}); }

  void start(int64_t task, Interval keys) {
    start(HeadGroup::sharing_keys(logits_, task / plan_.sweeps), plan_.rows_of(task % plan_.sweeps), keys);
  }

  void start(HeadGroup group, Interval rows, Interval keys) {
    group_ = group, keys_ = {}, tile_count_ = ceil_div(rows.size(), kTileRows);
    for (int i = 0; i < tile_count_; ++i) {
      load_rows(tiles_[i], i, rows & Interval{rows.first + i * kTileRows, rows.first + (i + 1) * kTileRows}, keys);
      keys_ = keys_.hull(tiles_[i].seen_by_any);
    }
  }

  // Visits each tile in which some row may see some key. `softcap_slope`, if given, receives tanh' for that tile.
  template <class Visit>
  void run(Visit visit, float* softcap_slope = nullptr) {
    for (int64_t first = keys_.first / kTileKeys * kTileKeys; first < keys_.last; first += kTileKeys) {
      const KeyTile tile(logits_, group_, keys_ & Interval{first, first + kTileKeys});
      if (tile.keys.empty()) continue;
      k_.read(tile, keys_.last, tile_count_ * (kTileKeys / kRegisterRows));
      v_.read(tile, keys_.last, tile_count_ * (value_size_ / kRegisterRows - 1));
      for (const RowTile& rows : *this) {
        Interval keys = tile.keys & rows.seen_by_any;
        if (keys.empty()) continue;
        if (k_.in_pairs() || v_.in_pairs()) keys.first -= (keys.first - tile.keys.first) % 2;  // a pair is never split
        build(rows, tile, keys, softcap_slope);
        visit(LogitTile{rows, keys, tile_, k_, v_});
      }
    }
  }

 private:
  // That spares a pass over each tile. Pairs stay exact only under a small power of two, as for head sizes 64 and 256.
  bool scales_queries() const {
    int exponent;
    return !k_.in_pairs() || (frexp(logits_.scale, &exponent) == 0.5 && -16 < exponent && exponent <= 1);
  }

  void load_rows(RowTile& tile, int index, Interval rows, Interval keys) {
    tile.index = index, tile.rows = rows.size(), tile.vectors = ceil_div(rows.size(), kLanes);
    tile.seen_by_any = {}, tile.seen_by_all = keys;
    for (int v = 0; v < tile.vectors; ++v) tile.start[v] = tile.end[v] = IntVec{};
    RowId row = group_.row(rows.first);
    for (int r = 0; r < tile.rows; ++r) {
      const Interval seen = visible_keys(logits_, row) & keys;
      tile.row[r] = row;
      tile.start[r / kLanes][r % kLanes] = seen.first, tile.end[r / kLanes][r % kLanes] = seen.last;
      tile.seen_by_any = tile.seen_by_any.hull(seen), tile.seen_by_all = tile.seen_by_all & seen;
      if (++row.head == group_.first_head + group_.heads) row.head = group_.first_head, ++row.query;
    }
    tile.edited = edited_ + index * logits_.edits;
    for (int64_t e = 0; e < logits_.edits; ++e) {
      EditedRows& edited = tile.edited[e] = {};
      for (int r = 0; r < tile.rows; ++r)
        if (tile.row[r].at<uint8_t>(logits_.edit_rows, e)) edited.lanes[r / kLanes][r % kLanes] = -1, edited.any = true;
    }
    tile.queries = queries_ + index * factor_size(logits_.head_size);
    if (!tile.seen_by_any.empty())
      tile.read_as_factor(logits_.q, logits_.head_size, k_.in_pairs(), query_scale_, tile.queries);
  }

  // The one place where a tile of logits is made, for the forward pass, the backward pass and every readout.
  void build(const RowTile& rows, const KeyTile& tile, Interval keys, float* softcap_slope) {
    float* const out = tile_;
    const int64_t count = keys.size();
    if (k_.in_pairs())
      k_.times(keys, rows.queries, rows.vectors, AssignScaled{out, kTileRows, product_scale_});
    else
      k_.times(keys, rows.queries, rows.vectors, Assign{out, kTileRows});
    if (const float cap = logits_.softcap) {
      const float inverse = 1 / logits_.softcap;
      for (int64_t j = 0; j < count; ++j)
        for (int v = 0; v < rows.vectors; ++v) {
          const Vec squashed = vtanh(load(cell(out, j, v)) * inverse);
          store(cell(out, j, v), squashed * cap);
          if (softcap_slope) store(cell(softcap_slope, j, v), 1.f - squashed * squashed);
        }
    }
    if (logits_.bias)
      rows.read_transposed(logits_.bias, keys.first, count, [out, dtype = logits_.bias.dtype](int64_t j, int v, Vec bias) {
        store(cell(out, j, v), add_bias(load(cell(out, j, v)), bias, dtype));
      });
    for (int64_t e = 0; e < logits_.edits; ++e) {
      if (!rows.edited[e].any) continue;
      if (rows.vectors == kTileVectors)
        add_edit<kTileVectors>(e, rows, 0, keys);
      else
        for (int v = 0; v < rows.vectors; ++v) add_edit<1>(e, rows, v, keys);
    }
    if (logits_.allowed)
      rows.read_transposed(logits_.allowed, keys.first, count, [out](int64_t j, int v, Vec allowed) {
        store(cell(out, j, v), hide_unless(allowed != 0.f, load(cell(out, j, v))));
      });
    if (!tile.has_padding && (keys & rows.seen_by_all).size() == count) return;
    for (int64_t j = 0; j < count; ++j) {
      const int32_t key = tile.is_padding(keys.first + j) ? -1 : keys.first + j;
      for (int v = 0; v < rows.vectors; ++v) {
        const Vec logit = hide_unless(rows.start[v] <= key, load(cell(out, j, v)));
        store(cell(out, j, v), hide_unless(rows.end[v] > key, logit));
      }
    }
  }

  // To `N` vectors of rows side by side, so that their marks stay in registers.
  template <int N>
  void add_edit(int64_t edit, const RowTile& rows, int first_vector, Interval keys) {
    const EditedRows edited = rows.edited[edit];
    const char* source = logits_.edit_bias.address(group_.batch, 0, edit, keys.first);
    const int64_t stride = logits_.edit_bias.stride[3];
    float* out = cell(tile_, 0, first_vector);
    for (int64_t j = keys.size(); j > 0; --j, source += stride, out += kTileRows) {
      const float bias = load<float>(source);
      if (bias == 0) continue;
      HFA_UNROLL
      for (int v = 0; v < N; ++v) {
        const Vec logit = load(out + v * kLanes);
        store(out + v * kLanes, edited.lanes[first_vector + v] ? logit + bias : logit);
      }
    }
  }

  const Logits& logits_;
  const SweepPlan& plan_;
  const int64_t value_size_;
  KeyFactor k_, v_;
  const PairUnits units_;
  const float query_scale_, product_scale_;
  RowTile* const tiles_;
  float* const queries_;
  float* const tile_;
  EditedRows* const edited_;
  HeadGroup group_{};
  Interval keys_{};
  int tile_count_ = 0;
};

// Runs a Worker, whose task is one sweep, over all rows.
template <class Worker, class Args>
Status run_sweeps(Job& job, const Args& args) {
  const int64_t threads = useful_threads(job, args.logits);
  const SweepPlan plan = SweepPlan::for_rows(args.logits, threads);
  return run_tasks<Worker>(job, threads, plan.tasks(), args, plan);
}
