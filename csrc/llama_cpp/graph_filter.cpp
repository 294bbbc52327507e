// llama.cpp asks its callback about every node of every graph, a thousand a token. This answers for the nodes that
// cannot be attention, so that Python hears of a few, and of none while nothing is being captured.
#include <stdint.h>

#define HFA_EXPORT extern "C" __attribute__((visibility("default")))

// Raise this, and its twin in graph_filter.py, whenever GraphFilter changes.
HFA_EXPORT int hfa_filter_version() { return 1; }

// hf_attn_scores/llama_cpp/graph_filter.py fills this in, once the layout of ggml's tensors has been checked.
struct GraphFilter {
  void (*visit)(const void* node);
  int64_t op_offset, second_source_offset;
  int64_t softmax, flash_attention, set_rows, mul_mat, permute;
  int64_t is_active;
  int64_t unanswered;  // `visit` takes 1 off, unless an exception such as Ctrl-C cut it short
};

// Asked beforehand, returns whether to stop after this node. Afterwards, false would abort the graph with no error.
HFA_EXPORT bool hfa_filter_node(const char* node, bool is_asking, GraphFilter* filter) {
  auto visit = [&] { ++filter->unanswered, filter->visit(node); };
  auto op_of = [&](const char* tensor) { return *reinterpret_cast<const int32_t*>(tensor + filter->op_offset); };
  if (!is_asking) return visit(), true;
  if (!filter->is_active) return false;
  const int32_t op = op_of(node);
  if (op == filter->softmax || op == filter->set_rows) visit();
  if (op != filter->mul_mat) return op == filter->flash_attention;
  return op_of(*reinterpret_cast<const char* const*>(node + filter->second_source_offset)) == filter->permute;
}
