// The C interface. hf_attn_scores/backends/cpu/abi.py packs these structs field by field, and checks every
// shape, stride and dtype first: nothing is validated on this side. Every field is 8 bytes wide.
#pragma once

#include <stdint.h>

constexpr int64_t kAbiVersion = 6;

enum DType : int64_t { kFloat32, kBFloat16, kFloat16, kBool, kInt32, kInt64 };

// kPaused hands control back so that Python can see Ctrl-C. Calling again with the same Job continues.
enum Status : int { kDone, kPaused, kOutOfMemory, kThreadsFailed };

// A tensor [batch, head, row, column]. Strides are in bytes and 0 broadcasts. Null data means absent.
struct Operand {
  char* data;
  DType dtype;
  int64_t stride[4];

  explicit operator bool() const { return data != nullptr; }
  char* address(int64_t batch, int64_t head, int64_t row, int64_t column = 0) const {
    return data + batch * stride[0] + head * stride[1] + row * stride[2] + column * stride[3];
  }
  template <class T>
  T& at(int64_t batch, int64_t head, int64_t row, int64_t column = 0) const {
    return *reinterpret_cast<T*>(address(batch, head, row, column));
  }
};

using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain, void (*body)(int64_t, int64_t, void*),
                                void* context);

struct Job {
  ParallelFor parallel_for;
  int64_t threads;
  int64_t pause_after_ns;
  int64_t next_task;
};

// logit = softcap * tanh(scale * q.k / softcap) + bias + edits where the key is visible, and -inf elsewhere.
struct Logits {
  int64_t batch, heads, kv_heads, queries, keys, head_size;
  double scale, softcap;  // softcap 0 means none
  Operand q, k;
  Operand start, end;  // int32 [B,1,Q,1]: the interval of keys that a query may see
  Operand key_valid;   // bool [B,1,1,K]
  Operand allowed;     // bool [B,H,Q,K]
  Operand bias;        // [B,H,Q,K]
  int64_t edits;
  Operand edit_rows;  // bool [B,H,Q,edits]: the rows to which each edit adds its bias
  Operand edit_bias;  // fp32 [B,1,edits,K]

  int64_t heads_per_kv_head() const { return heads / kv_heads; }
};

// p = exp(logit - lse - residual). The residual is what rounding lse to fp32 lost. Both are [B,H,Q,1].
struct Normalizer {
  Operand lse, residual;
};

struct Dropout {
  Operand seeds;  // int32 [B,H,Q,2]
  double probability;
};

// Outputs are fp32 unless stated, with adjacent columns.

struct ForwardArgs {
  Logits logits;
  Operand v;  // absent for a pass that only wants the normalizer or the moments
  int64_t value_size;
  Operand sinks;  // fp32 [B,H,Q,1]
  Dropout dropout;
  Operand out;  // fp32 or bf16
  Normalizer normalizer;
  Operand moments;  // optional [B,H,Q,4]: see RunningSoftmax
  Operand free_moments;  // optional [B,H,Q,2]: the first two alone, the peak and the sum, which every pass has
  // A call with few rows adds to `checksums`, int64 [1,1,1,2], that of the keys before `earlier_keys`, and that of
  // those from there to `checked_keys`.
  int64_t earlier_keys, checked_keys;
  Operand checksums;
};

enum OverHeads : int64_t { kEachHead, kSumOfHeads, kMaxOfHeads };

struct BlockArgs {
  Logits logits;
  Normalizer normalizer;  // absent to get the logits themselves
  OverHeads over_heads;   // needs a normalizer
  int64_t rows_of_pass;   // for each KV head, in the forward pass that these rows are from; or 0 if they are all
  Operand out;            // [B,H,Q,K], or [B,1,Q,K] over heads
};

struct TopKArgs {
  Logits logits;
  Normalizer normalizer;
  int64_t count;    // at most the number of keys
  Operand values;   // [B,H,Q,count], largest first
  Operand indices;  // int64
};

struct SpanArgs {
  Logits logits;
  Normalizer normalizer;
  Operand spans;  // int32 [1,1,count,2]
  int64_t count;
  int64_t take_max;
  Operand out;  // [B,H,Q,count]
};

struct ColumnArgs {
  Logits logits;
  Normalizer normalizer;
  Operand weights;  // optional fp32 [B,H,Q,1]
  int64_t take_max;
  Operand out;  // [B,H,1,K]
};

struct ExtendArgs {
  int64_t batch, heads, row_bytes;
  int64_t known, held, count;  // rows from `known` to `held` are compared, and if alike, the rest are copied
  Operand kept, k;             // with adjacent columns
  int64_t alike;               // the result: the first row that differs, or else `count`
};

struct BackwardArgs {
  Logits logits;
  Normalizer normalizer;
  Operand v;  // absent, as are grad_out and grad_v, for the gradient of a row statistic
  int64_t value_size;
  Dropout dropout;
  Operand grad_out;
  Operand statistic;  // fp32 [B,H,Q,3]: with t = ln p + [0], the gradient of p is t ([1] + [2] t) - delta
  Operand delta;  // fp32 [B,H,Q,1]: sum(grad_out * out) - grad_lse
  int64_t parts;
  Operand progress;  // int64 [B,Hkv,parts,1], zeroed: row groups finished, for resuming
  Operand grad_q;
  Operand grad_k, grad_v;  // [B,Hkv*parts,K,size rounded up to 16], zeroed
  Operand grad_bias;       // optional [B,H,Q,K], zeroed
  Operand grad_edits;      // optional [B,Hkv*parts,edits,K], zeroed
};
