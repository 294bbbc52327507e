// What a forward pass leaves for each row, in either tile layout.
#pragma once

#include "logits.h"

// Writes a finished row's normalizer and moments. Returns the factor that turns its sum of e * v into its output.
inline float finish_row(const ForwardArgs& args, RowId row, float peak, float sum, float first, float second) {
  if (const Operand& wanted = args.moments ? args.moments : args.free_moments) {
    float* moments = &row.at(wanted);
    moments[0] = sum != sum ? sum : peak, moments[1] = sum;
    if (args.moments) {
      const double mean = sum == 0 ? 0 : double(first) / sum;
      moments[2] = mean, moments[3] = sum == 0 ? 0 : double(second) / sum - mean * mean;
    }
  }
  const float sink = args.sinks ? row.at(args.sinks) : -kInfinity;
  float top = peak, share = 1, total = sum;
  if (sink > peak)
    top = sink, share = expf(peak - sink), total = sum * share + 1;
  else if (sink != -kInfinity)
    total += expf(sink - peak);
  const float log_total = logf(total), lse = top + log_total;
  row.at(args.normalizer.lse) = lse;
  row.at(args.normalizer.residual) = total == 0 ? 0 : (top - lse) + log_total;
  return total == 0 ? 0 : share / total;
}
