// llama.cpp asks its callback about every node of every graph, a thousand a token. This answers for the nodes that
// cannot be attention, so that Python hears of a few, and of none while nothing is being captured.
#pragma once

#include <stdint.h>

// hf_attn_scores/llama_cpp/ggml.py fills this in, once it has checked the layout of ggml's tensors.
struct GraphFilter {
  void (*visit)(const void* node);
  int64_t op_offset, second_source_offset;
  int64_t softmax, flash_attention, set_rows, mul_mat, permute;
  int64_t is_active;
  int64_t unanswered;  // `visit` takes 1 off, unless an exception such as Ctrl-C cut it short
};

// Asked beforehand, returns whether to stop after this node. Afterwards, false would abort the graph with no error.
inline bool filter_node(const char* node, bool is_asking, GraphFilter& filter) {
  auto visit = [&] { ++filter.unanswered, filter.visit(node); };
  auto op_of = [&](const char* tensor) { return *reinterpret_cast<const int32_t*>(tensor + filter.op_offset); };
  if (!is_asking) return visit(), true;
  if (!filter.is_active) return false;
  const int32_t op = op_of(node);
  if (op == filter.softmax || op == filter.set_rows) visit();
  if (op != filter.mul_mat) return op == filter.flash_attention;
  return op_of(*reinterpret_cast<const char* const*>(node + filter.second_source_offset)) == filter.permute;
}
