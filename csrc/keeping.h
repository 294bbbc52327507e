// Extends a map's copy of a layer's keys by a decoding step's, provided that the earlier ones are still the same.
#pragma once

#include "scheduler.h"

constexpr int64_t kComparedBytesPerTask = 1 << 17;

struct ComparisonPlan {
  int64_t task_rows, tasks_per_head;
};

class ComparisonWorker {
 public:
  ComparisonWorker(Scratch&, const ExtendArgs& args, const ComparisonPlan& plan, bool* const& differs)
      : args_(args), plan_(plan), differs_(differs) {}

  void operator()(int64_t task) {
    const int64_t plane = task / plan_.tasks_per_head, batch = plane / args_.heads, head = plane % args_.heads;
    const int64_t first = task % plan_.tasks_per_head * plan_.task_rows, last = min(first + plan_.task_rows, args_.same);
    const bool is_packed = args_.kept.stride[2] == args_.row_bytes && args_.k.stride[2] == args_.row_bytes;
    const int64_t run = is_packed ? last - first : 1;
    for (int64_t row = first; row < last && !__atomic_load_n(differs_, __ATOMIC_RELAXED); row += run)
      if (memcmp(args_.kept.address(batch, head, row), args_.k.address(batch, head, row), run * args_.row_bytes))
        __atomic_store_n(differs_, true, __ATOMIC_RELAXED);
  }

 private:
  const ExtendArgs& args_;
  const ComparisonPlan& plan_;
  bool* const differs_;
};

inline Status extend(Job& job, const ExtendArgs& args) {
  const int64_t task_rows = ceil_div(kComparedBytesPerTask, args.row_bytes), planes = args.batch * args.heads;
  const ComparisonPlan plan{task_rows, ceil_div(args.same, task_rows)};
  const int64_t threads = planes * args.same > task_rows ? job.threads : 1;
  bool differs = false;
  const Status status = run_tasks<ComparisonWorker>(job, threads, planes * plan.tasks_per_head, args, plan, &differs);
  if (differs || status != kDone) return differs ? kDiffers : status;
  for (int64_t batch = 0; batch < args.batch; ++batch)
    for (int64_t head = 0; head < args.heads; ++head)
      for (int64_t row = args.same; row < args.count; ++row)
        memcpy(args.kept.address(batch, head, row), args.k.address(batch, head, row), args.row_bytes);
  return kDone;
}
