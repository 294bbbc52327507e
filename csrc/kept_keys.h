// Extends a map's copy of a layer's keys by a decoding step's, provided that the earlier ones are still the same.
#pragma once

#include "scheduler.h"

// A checksum of keys, cheap enough to take while attention has them in the cache, so that they need not be compared.
// It is the NH hash: each pair of 32-bit words is masked with pseudo-random bits of its place, and their products are
// summed. So any parts add up in any order, and a change goes unnoticed about once in 2^32 at worst.
class KeyChecksum {
 public:
  KeyChecksum(Scratch& scratch, const Logits& logits, bool is_wanted)
      : k_(logits.k), kv_heads_(logits.kv_heads), row_bytes_(logits.head_size * (k_.dtype == kFloat32 ? 4 : 2)),
        column_masks_(is_wanted ? scratch.take<uint32_t>(round_up(row_bytes_, sizeof(BitVec)) / 4) : nullptr) {
    for (int64_t i = 0; column_masks_ && i < round_up(row_bytes_, sizeof(BitVec)) / 4; ++i) column_masks_[i] = mixed(~i);
  }

  uint64_t of(int64_t batch, int64_t kv_head, int64_t first, int64_t last) const {
    const uint64_t plane = uint64_t(batch * kv_heads_ + kv_head) << 32;
    const int64_t whole = row_bytes_ / sizeof(BitVec) * sizeof(BitVec), stride = k_.stride[2];
    const char* row = k_.address(batch, kv_head, first);
    WideVec sums{};
    for (int64_t key = first; key < last; ++key, row += stride) {
      const BitVec row_mask = BitVec{} + mixed(plane + key);
      auto add = [&](BitVec words, int64_t offset) {
        sums += products_of_pairs(words ^ row_mask ^ load<BitVec>(column_masks_ + offset / 4));
      };
      for (int64_t offset = 0; offset < whole; offset += sizeof(BitVec)) add(load<BitVec>(row + offset), offset);
      if (__builtin_expect(whole < row_bytes_, 0)) {
        BitVec rest{};
        memcpy(&rest, row + whole, row_bytes_ - whole);
        add(rest, whole);
      }
    }
    uint64_t total = 0;
    for (int i = 0; i < kLanes / 2; ++i) total += sums[i];
    return total;
  }

 private:
  typedef uint64_t WideVec __attribute__((vector_size(4 * kLanes)));

  static HFA_INLINE uint32_t mixed(uint64_t place) {
    place = (place + 1) * 0x9e3779b97f4a7c15u;
    return (place ^ place >> 29) * 0xd6e8feb86659fd93u >> 32;
  }

  static HFA_INLINE WideVec products_of_pairs(BitVec words) {
    const WideVec pairs = (WideVec)words, high = pairs >> 32;
#if defined(__AVX512F__)
    return (WideVec)_mm512_mul_epu32((__m512i)pairs, (__m512i)high);
#elif defined(__AVX2__)
    return (WideVec)_mm256_mul_epu32((__m256i)pairs, (__m256i)high);
#else
    return (pairs & 0xffffffffu) * high;
#endif
  }

  const Operand k_;
  const int64_t kv_heads_, row_bytes_;
  uint32_t* const column_masks_;
};

constexpr int64_t kComparedBytesPerTask = 1 << 17;

class ComparisonWorker {
 public:
  ComparisonWorker(Scratch&, ExtendArgs* const& args, const int64_t& task_rows) : args_(*args), task_rows_(task_rows) {}

  // The earliest rows of every head come first, since a difference there spares all later ones.
  void operator()(int64_t task) {
    const int64_t planes = args_.batch * args_.heads, batch = task % planes / args_.heads, head = task % args_.heads;
    const int64_t first = args_.known + task / planes * task_rows_;
    int64_t alike = __atomic_load_n(&args_.alike, __ATOMIC_RELAXED);
    const int64_t last = min(first + task_rows_, min(args_.held, alike));
    auto differ = [&](int64_t row, int64_t rows) {
      return memcmp(args_.kept.address(batch, head, row), args_.k.address(batch, head, row), rows * args_.row_bytes);
    };
    const bool is_packed = args_.kept.stride[2] == args_.row_bytes && args_.k.stride[2] == args_.row_bytes;
    if (last <= first || (is_packed && !differ(first, last - first))) return;
    int64_t row = first;
    while (row < last && !differ(row, 1)) ++row;
    while (row < min(last, alike) &&
           !__atomic_compare_exchange_n(&args_.alike, &alike, row, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
    }
  }

 private:
  ExtendArgs& args_;
  const int64_t task_rows_;
};

inline Status extend(Job& job, ExtendArgs& args) {
  const int64_t task_rows = ceil_div(kComparedBytesPerTask, args.row_bytes), planes = args.batch * args.heads;
  if (const int64_t compared = args.held - args.known) {
    const int64_t threads = planes * compared > task_rows ? job.threads : 1;
    const Status status = run_tasks<ComparisonWorker>(job, threads, planes * ceil_div(compared, task_rows), &args, task_rows);
    if (status != kDone || args.alike < args.held) return status;
  }
  for (int64_t batch = 0; batch < args.batch; ++batch)
    for (int64_t head = 0; head < args.heads; ++head)
      for (int64_t row = args.held; row < args.count; ++row)
        memcpy(args.kept.address(batch, head, row), args.k.address(batch, head, row), args.row_bytes);
  return kDone;
}
