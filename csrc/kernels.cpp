// The library's entry points. setup.py compiles this file once for each instruction set.
#include "backward.h"
#include "decode.h"
#include "forward.h"
#include "over_heads.h"
#include "readouts.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>
#endif

#define HFA_EXPORT extern "C" __attribute__((visibility("default")))

HFA_EXPORT int hfa_abi_version() { return kAbiVersion; }

// Linux lends the tile registers only to a process that asks, and a virtual machine may show them and yet refuse.
[[maybe_unused]] static bool may_use_amx() {
#if defined(__x86_64__) && defined(__linux__)
  constexpr unsigned kBFloat16AndTileBits = 1 << 22 | 1 << 24;
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx & kBFloat16AndTileBits) == kBFloat16AndTileBits &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

// 0: baseline, 1: AVX2, 2: AVX-512, 3: with bf16 dot products, 4: with AMX. Only the baseline build is safe to ask.
HFA_EXPORT int hfa_instruction_level() {
#if defined(__x86_64__)
  unsigned eax, ebx, ecx, edx;
  const bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  __builtin_cpu_init();
  if (!has_f16c || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512dq") ||
      !__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512vl"))
    return 1;
  constexpr unsigned kBFloat16Bit = 1 << 5;
  if (!__get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) || !(eax & kBFloat16Bit)) return 2;
  return may_use_amx() ? 4 : 3;
#else
  return 0;
#endif
}

// On Zen 5 a bf16 dot product takes as long as one multiply-add and does two. Intel's are slower than widening.
HFA_EXPORT int hfa_prefers_pairs() {
#if defined(__x86_64__)
  __builtin_cpu_init();
  return __builtin_cpu_is("amd") != 0;
#else
  return 0;
#endif
}

HFA_EXPORT int hfa_forward(Job* job, const ForwardArgs* args) {
  return has_few_rows(args->logits) ? decode(*job, *args) : run_sweeps<ForwardWorker>(*job, *args);
}

HFA_EXPORT int hfa_backward(Job* job, const BackwardArgs* args) { return backward(*job, *args); }

HFA_EXPORT int hfa_block(Job* job, const BlockArgs* args) {
  if (args->over_heads) {
    const OverHeadsPlan plan(args->logits);
    return run_tasks<OverHeadsWorker>(*job, useful_threads(*job, args->logits), plan.tasks(), *args, plan);
  }
  // A sweep in pairs rounds in a way that only another sweep repeats.
  const bool was_in_pairs = args->rows_of_pass > kFewRows && go_in_pairs(args->logits.q, args->logits.k);
  if (has_few_rows(args->logits) && !was_in_pairs) {
    const SplitPlan plan(*job, args->logits);
    return run_tasks<FewRowsBlockWorker>(*job, plan.threads, plan.tasks(), *args, plan);
  }
  const int64_t threads = useful_threads(*job, args->logits);
  const BlockPlan plan(args->logits, threads);
  return run_tasks<BlockWorker>(*job, threads, plan.rows.tasks() * plan.stripes, *args, plan);
}

HFA_EXPORT int hfa_top_k(Job* job, const TopKArgs* args) { return run_sweeps<TopKWorker>(*job, *args); }

HFA_EXPORT int hfa_spans(Job* job, const SpanArgs* args) { return run_sweeps<SpanWorker>(*job, *args); }

HFA_EXPORT int hfa_columns(Job* job, const ColumnArgs* args) {
  const int64_t threads = useful_threads(*job, args->logits);
  const ColumnPlan plan(args->logits, threads);
  return run_tasks<ColumnWorker>(*job, threads, plan.rows.groups * plan.stripes, *args, plan);
}

HFA_EXPORT int hfa_extend(Job* job, ExtendArgs* args) { return extend(*job, *args); }

// Multiply-adds that never leave the registers, for benchmarks to measure the chip's limit. Returns the FLOPs done.
HFA_EXPORT double hfa_peak_flops(int64_t rounds) {
  constexpr int kSums = kRegisterRows * kTileVectors;
  volatile float opaque = 0.5f;
  const Vec factor = splat(opaque);
  Vec sums[kSums];
  for (int i = 0; i < kSums; ++i) sums[i] = splat(opaque + i);
  for (int64_t round = 0; round < rounds; ++round) {
    _Pragma("GCC unroll 24")
    for (int i = 0; i < kSums; ++i) sums[i] = sums[i] * factor + factor;
  }
  for (int i = 0; i < kSums; ++i) opaque = sum_lanes(sums[i]);
  return 2.0 * kLanes * kSums * rounds;
}
