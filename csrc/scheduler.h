// Runs tasks on torch's threads. Each task owns its output, so who runs which never changes a bit.
#pragma once

#include <stdlib.h>
#include <time.h>

#include "abi.h"
#include "simd.h"

// A worker's scratch memory. After a failed allocation the worker must not run.
class Scratch {
 public:
  Scratch() = default;
  Scratch(const Scratch&) = delete;
  ~Scratch() {
    while (count_) free(blocks_[--count_]);
  }

  template <class T = float>
  T* take(int64_t elements) {
    void* block = nullptr;
    if (count_ == kMaxBlocks || posix_memalign(&block, 64, max(elements, 1) * sizeof(T)))
      failed_ = true;
    else
      blocks_[count_++] = block;
    return static_cast<T*>(block);
  }
  bool failed() const { return failed_; }

 private:
  static constexpr int kMaxBlocks = 32;
  void* blocks_[kMaxBlocks];
  int count_ = 0;
  bool failed_ = false;
};

// Peaked attention is full of probabilities below 1e-38, and x86 takes a microcode trap for each one.
class FlushSubnormals {
#if defined(__SSE2__)
 public:
  FlushSubnormals() : saved_(_mm_getcsr()) { _mm_setcsr(saved_ | _MM_FLUSH_ZERO_ON); }
  ~FlushSubnormals() { _mm_setcsr(saved_); }

 private:
  unsigned saved_;
#endif
};

class Deadline {
 public:
  explicit Deadline(const Job& job) : end_(now() + job.pause_after_ns) {}
  bool passed() const { return now() >= end_; }

 private:
  static int64_t now() {
    timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * int64_t{1000000000} + time.tv_nsec;
  }
  int64_t end_;
};

// Below this many multiply-adds, waking a second thread costs more than it saves.
constexpr double kParallelWork = 1 << 16;

inline int64_t useful_threads(const Job& job, const Logits& logits) {
  const double work = double(logits.batch) * logits.heads * logits.queries * logits.keys * (logits.head_size + 16);
  return work < kParallelWork ? 1 : job.threads;
}

// Each thread builds `Worker(scratch, plan...)`, and calls it with task numbers drawn from the job's counter.
template <class Worker, class... Plan>
Status run_tasks(Job& job, int64_t threads, int64_t tasks, const Plan&... plan) {
  const Deadline deadline(job);
  bool out_of_memory = false;
  auto work = [&] {
    [[maybe_unused]] FlushSubnormals flush;
    Scratch scratch;
    Worker worker(scratch, plan...);
    if (scratch.failed()) return __atomic_store_n(&out_of_memory, true, __ATOMIC_RELAXED);
    do {
      const int64_t task = __atomic_fetch_add(&job.next_task, 1, __ATOMIC_RELAXED);
      if (task >= tasks) break;
      worker(task);
    } while (!deadline.passed());
  };
  auto body = [](int64_t, int64_t, void* context) { (*static_cast<decltype(work)*>(context))(); };
  threads = min(threads, tasks);
  if (threads <= 1)
    work();
  else if (job.parallel_for(0, threads, 1, body, &work))
    return kThreadsFailed;
  return out_of_memory ? kOutOfMemory : job.next_task < tasks ? kPaused : kDone;
}
